"""Small tables as a person would write them, and lookups in them."""

import json

from lora_ops.core.configs import Config
from lora_ops.core.shapes import Call, Shape
from lora_ops.core.target import Target
from lora_ops.tuning import lookup

H200 = Target(132, 227 * 1024, True, True, has_fp8_mma=True, name="NVIDIA H200", architecture="sm90")
QKV = Shape(16, 4096, (4096, 1024, 1024), 16, 2)
W13 = Shape(512, 2048, (768, 768), 16, 2, top_k=8, experts=128)
W2 = Shape(512, 768, (2048,), 16, 2, top_k=8, experts=128, is_w2=True)
NONE = Config()


def layer_of(shape, **entries):
    layer = {"inputs": shape.in_features, "widths": shape.out_features, "rank": shape.rank}
    if shape.top_k:
        layer.update(experts=shape.experts, top_k=shape.top_k)
    return {**layer, "element_size": shape.itemsize, "rows": {shape.rows: entries}}


def table_text(*layers, gpu=H200.name, **others):
    return json.dumps({"lora_ops_table": 1, "gpu": gpu, "layers": layers, **others}, indent=1)


def put(folder, *layers, gpu=H200.name, name="mine.json"):
    (folder / name).write_text(table_text(*layers, gpu=gpu))
    return folder / name


def nested(keys, leaf):
    return {keys[0]: nested(keys[1:], leaf)} if keys else leaf


def put_vllm(folder, kind, levels):
    path = folder / f"NVIDIA_H200_{kind}.json"
    path.write_text(json.dumps(levels))
    return path


def choose(op, shape, target=H200, shrink=NONE, expand=NONE, num_slots=8):
    query = lookup.Query(Call(op, shape, num_slots), target, shrink, expand)
    choice = lookup.choose(query)
    assert lookup.plan(query) == choice.plan
    return choice


def ruled(op, shape, target=H200):
    return lookup.default_plan(op, shape.rounded(), target)


def shrink_alone(shape):
    return shape._replace(out_features=(0,) * len(shape.out_features))


def expand_alone(shape):
    return shape._replace(in_features=0, is_w2=shape.top_k > 0 and len(shape.out_features) == 1)
