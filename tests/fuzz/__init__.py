"""One harness for each parser of outside data. They need atheris, and pytest does not run them.

Run one as ``python -m tests.fuzz.gbs -max_total_time=60``. Make a test of whatever it finds.
"""
