"""Which strategy a call gets, and with which configs."""

FOLDER_VARIABLE = "LORA_OPS_TUNED_CONFIG_FOLDER"
