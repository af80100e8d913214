"""`python -m lora_ops.cli`."""

from lora_ops.cli import main

if __name__ == "__main__":
    main()
