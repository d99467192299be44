"""The terminal's side of `raytrain serve`."""

import json
import os
import shlex
import time
from contextlib import suppress
from typing import Any

import requests

from raytrain.cli.terminal import console, print_line, warning
from raytrain.config.service import TOKEN_VARIABLE, service_from
from raytrain.errors import InputError, RaytrainError, Stopped
from raytrain.pipeline.signals import StopSignal
from raytrain.process import is_loopback

_WATCH_SECONDS = 2
_LABELS_SHOWN = 3


def run_service(models: list[str], settings: dict[str, Any], ask: str | None) -> None:
    """Serve until Ctrl-C, and say when a model changes. With `ask`, send that text to each model and then stop."""
    service = service_from({"models": models_by_name(models)} | settings)
    token = os.environ.get(TOKEN_VARIABLE)
    if not is_loopback(service.host) and not token:
        console().print(warning(f"Anyone who can reach {service.host} can use the models. Set {TOKEN_VARIABLE}."))
    with suppress(Stopped), StopSignal().handled(at_once=True), requests.Session() as session:
        print_line("Loading the models and starting Ray Serve", "dim")
        from raytrain.serving.service import serving

        session.trust_env = False  # no proxy
        if token:
            session.headers["Authorization"] = f"Bearer {token}"
        with serving(service) as url:
            known = _show_changes(session, url, {})
            if ask is not None:
                for name, model in known.items():
                    top_labels_only = len(model["labels"]) > _LABELS_SHOWN and "top_k" in model["parameters"]
                    _ask(session, f"{url}/models/{name}", ask, top_labels_only)
                return
            print_line(f"Try: {_curl(f'{url}/models/{next(iter(known))}', {'inputs': 'A text'})}")
            print_line(f"The API is at {url}/docs. Ctrl-C stops.")
            while True:
                time.sleep(_WATCH_SECONDS)
                with suppress(requests.RequestException):  # a replica may be restarting
                    known = _show_changes(session, url, known)


def models_by_name(arguments: list[str]) -> dict[str, str]:
    models: dict[str, str] = {}
    for argument in arguments:
        name, equals, source = argument.partition("=")
        if not equals or name in models:
            raise InputError(f"{argument}: give each model a name of its own, as in clauses=~/raytrain-runs/clauses.")
        models[name] = source
    return models


def _show_changes(session: requests.Session, url: str, known: dict[str, Any]) -> dict[str, Any]:
    reply = session.get(f"{url}/models", timeout=30)
    reply.raise_for_status()
    models = {model["name"]: model for model in reply.json()["models"]}
    for name, model in models.items():
        if model["hash"] != known.get(name, {}).get("hash"):
            print_line(
                f"Serving {url}/models/{name}: {model['task']}, {model['runtime']}, {model['hash'][:12]}", "bold"
            )
        if model["problem"] and model["problem"] != known.get(name, {}).get("problem"):
            console().print(warning(f"{name} keeps its old version. {model['problem']}"), soft_wrap=True)
    return models


def _ask(session: requests.Session, url: str, text: str, top_labels_only: bool) -> None:
    body = {"inputs": text} | ({"parameters": {"top_k": _LABELS_SHOWN}} if top_labels_only else {})
    print_line(f"$ {_curl(url, body)}")
    reply = session.post(url, json=body, timeout=600)
    if not reply.ok:
        raise RaytrainError(f"{url} answered {reply.status_code}: {reply.text}")
    print_line(reply.text)


def _curl(url: str, body: Any) -> str:
    token = f' -H "Authorization: Bearer ${TOKEN_VARIABLE}"' if os.environ.get(TOKEN_VARIABLE) else ""
    return f"curl {shlex.quote(url)}{token} -d {shlex.quote(json.dumps(body))}"
