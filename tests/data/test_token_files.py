from raytrain.pipeline.plan import make_plan
from raytrain.storage import locate


def test_a_partitions_metadata_keeps_the_keys_that_older_caches_have(project):
    job = project.job("mlm")
    (token_file,) = make_plan(job).data.summary.corpora[0]
    stored = (locate(job.storage) / ".cache/tokens" / f"{token_file.name}.json").read_json()
    assert list(stored) == ["run", "content", "lengths", "leftovers", "held_bytes", "with_unknowns"]
    assert stored["run"] == {"name": token_file.name, "dtype": "<u2", "tokens": token_file.tokens}
    assert list(stored["leftovers"]) == ["bad_count", "bad", "notes", "mended", "findings"]
