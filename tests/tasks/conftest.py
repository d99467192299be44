import pytest
import transformers

from raytrain.data.tokenizer import Tokenizer
from raytrain.tasks import task_class


@pytest.fixture
def make_task(models):
    def make(name, model="bert", max_length=32, labels=(), **options):
        cls, tokenizer = task_class(name), transformers.AutoTokenizer.from_pretrained(models[model])
        counts = labels if isinstance(labels, dict) else dict.fromkeys(labels, 1)
        return cls(Tokenizer(tokenizer, max_length), cls.Options(**options)).with_labels(counts)

    return make
