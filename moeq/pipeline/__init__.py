"""The pipeline behind `quantize` and `convert`, which runs one way: recipe, job, plan, tasks, shards.

`driver.write_checkpoint` takes a job through all of it.
"""
