import asyncio

from raytrain.data.records import Record
from raytrain.serving.batching import Batcher, batches_of_similar_length
from raytrain.serving.reloader import ModelVersion
from raytrain.serving.requests import InferenceRequest


def test_a_long_text_is_not_batched_with_short_ones():
    assert list(batches_of_similar_length([10, 500, 12, 9, 480, 100], int)) == [[500, 480], [100], [12, 10, 9]]


def test_a_short_text_overtakes_a_document_and_a_cancelled_one_stops(trained, tmp_path):
    version, sizes = ModelVersion.load(tmp_path / trained("ner"), "ner", "cpu", 1), []
    batcher, task = Batcher(sizes.append), version.saved.task
    document = [Record("the case of alice " * 30_000)]

    def answer(records):
        return batcher.answer(version, InferenceRequest(task, records, task.Parameters(), is_single=False))

    async def scenario():
        long = asyncio.create_task(answer(document))
        while not sizes:
            await asyncio.sleep(0.001)
        short = await answer([Record("in oslo")])
        assert short.replies[0][0]["word"] == "oslo" and not long.done()
        long.cancel()
        for _ in range(2):
            await answer([Record("a")])
        assert sizes[-1] == 1

    asyncio.run(scenario())
    assert sum(sizes) < len(version.saved.task.encode(document)[0].examples)
