from importlib.util import find_spec

from tests.support.triton_interpreter import interpret_without_a_gpu

if find_spec("triton"):
    interpret_without_a_gpu()
else:
    collect_ignore_glob = ["test_*"]
