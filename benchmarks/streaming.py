"""Tokens per second for clients of the chat route that stream at once, beside one generation at a time."""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import typer

import raytrain
from benchmarks.rig import SMOLLM


def main(chatdoctor: Path, model: str = SMOLLM, clients: int = 16, tokens: int = 128, alone: int = 4) -> None:
    """CHATDOCTOR is chatdoctor5k.json, whose questions are asked. The clients share the cores with the service."""
    questions = [each["input"] for each in json.loads(chatdoctor.read_text())[::97][: 2 * clients]]
    with raytrain.serve({"it": model}, port=0) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:

        def ask(question: str) -> tuple[str, list[float]]:
            """Return the answer, and the seconds after which each of its tokens came."""
            began = time.monotonic()
            messages = [{"role": "user", "content": question}]
            chunks = client.chat.completions.create(model="it", messages=messages, max_tokens=tokens, stream=True)
            pairs = [(chunk.choices[0].delta.content, time.monotonic() - began) for chunk in chunks]
            return "".join(text for text, _ in pairs), [seconds for _, seconds in pairs]

        def measure(name: str, at_once: int, asked: list[str]) -> tuple[float, list[str]]:
            began = time.monotonic()
            with ThreadPoolExecutor(at_once) as pool:
                texts, times = zip(*pool.map(ask, asked), strict=True)
            speed = sum(map(len, times)) / (time.monotonic() - began)
            first, last = (statistics.median(each[place] for each in times) for place in (0, -1))
            print(f"{name}: {speed:.0f} tokens/s; the first token after {first:.2f} s, and the last after {last:.2f} s")
            return speed, list(texts)

        ask("Hello.")
        slow, expected = measure("one at a time", 1, questions[:alone])
        fast, texts = measure(f"{clients} at once", clients, questions)
    print(f"{fast / slow:.1f} times as many; the same answers: {texts[:alone] == expected}\n{expected[0]}")


if __name__ == "__main__":
    typer.run(main)
