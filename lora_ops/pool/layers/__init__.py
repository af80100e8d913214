"""The forwards that stand in for a model's own: one class for each kind of module, listed in `kinds`.

None is a module, so the model's tree, parameters and state_dict stay as they are.
"""
