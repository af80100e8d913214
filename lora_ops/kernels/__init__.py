"""The Triton back end. back_end.py is its way in, and strategies.py lists the ways to serve a call."""
