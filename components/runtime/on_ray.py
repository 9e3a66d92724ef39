"""Placing an arm's nodes on a Ray cluster. Ray starts the ranks and any servers, and relays the ranks' messages."""

import json
import logging
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rlscale.components.core.errors import UserError, first_line
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.runtime.node import LocalNode, Node, NodeSpec, Waiting, WorkerDied, gloo_interface
from rlscale.components.sampling.sampler import uses_vllm
from rlscale.components.sampling.vllm.hosts import RELAYS_VARIABLE, LocalHost, Relay
from rlscale.components.system.child import free_port
from rlscale.components.system.devices import raise_open_file_limit
from rlscale.components.system.home import quiet_libraries
from rlscale.components.system.scratch import scratch_folder

try:
    import ray
    from ray.util.placement_group import placement_group, remove_placement_group
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as error:
    raise UserError('The ray launcher needs Ray. Install it with `pip install ".[ray]"`.') from error

_connecting = threading.Lock()


class _Host:
    """This actor runs one node. Ray has set its CUDA_VISIBLE_DEVICES to the GPUs of its bundle."""

    def place(self) -> tuple[str, int]:
        return ray.util.get_node_ip_address(), free_port()

    def start(self, spec: NodeSpec) -> None:
        quiet_libraries()
        self._node = LocalNode(replace(spec, environment=spec.environment | gloo_interface(self.place()[0])))

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._node, method)(*arguments)


class _ServerHost:
    """This actor holds the GPUs of one of vLLM's servers, which the leader starts through a relay."""

    def start(self, hardware: Hardware) -> tuple[str, str]:
        raise_open_file_limit()
        self._resources = ExitStack()
        host = LocalHost(hardware, os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        relay = Relay(ray.util.get_node_ip_address(), host, self._resources.enter_context(scratch_folder()))
        self._resources.callback(relay.close)
        return relay.url, relay.secret

    def stop(self) -> None:
        self._resources.close()


def _end(actor: Any, last_call: Callable[[], Any]) -> None:
    with suppress(ray.exceptions.RayError):
        ray.get(last_call(), timeout=30)
    ray.kill(actor)


class _RayNode:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def send(self, message: str) -> None:
        self._call("send", message)

    def receive(self, seconds: float) -> list[str]:
        return list(self._call("receive", seconds))

    def log(self) -> str:
        return f"{self._call('log')} on {_get(self._actor.place.remote())[0]}"

    def stop(self) -> None:
        _end(self._actor, partial(self._actor.call.remote, "stop"))

    def _call(self, method: str, *arguments: Any) -> Any:
        return _get(self._actor.call.remote(method, *arguments))


def _get(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise WorkerDied(f"A Ray node was lost, or lacks rlscale ({first_line(error)}). Run again.") from error


def launch_on_ray(hardware: Hardware, resources: ExitStack, waiting: Waiting) -> list[Node]:
    try:
        with _connecting:
            if not ray.is_initialized():
                ray.init(os.environ.get("RAY_ADDRESS", "auto"), logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError as error:
        raise UserError("No Ray cluster answers. Start one, or set RAY_ADDRESS to its head.") from error
    ranks = hardware.ranks[0] // hardware.nodes
    on_gpus = hardware.device == "gpu" or (hardware.device == "auto" and ray.cluster_resources().get("GPU", 0) > 0)
    size = hardware.vllm.tensor_parallel
    servers = hardware.vllm.gpus // size * uses_vllm(hardware)
    bundles = [{"CPU": ranks, "GPU": ranks * on_gpus}] * hardware.nodes + [{"CPU": 1, "GPU": size * on_gpus}] * servers
    bundles = [{name: count for name, count in bundle.items() if count} for bundle in bundles]
    # A server may share a node with ranks or with other servers, or have one to itself.
    group = placement_group(bundles, strategy="SPREAD" if servers else "STRICT_SPREAD")
    resources.callback(remove_placement_group, group)
    while not group.wait(5):
        largest = max(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"])
        reason = f"Waiting for Ray to find room for {bundles}."
        if on_gpus and largest < ranks:
            reason += f" Its largest node has {largest:g} GPUs: raise hardware.nodes."
        waiting(reason)

    def actor_in(index: int, kind: type) -> Any:
        needs = {"num_cpus": bundles[index]["CPU"], "num_gpus": bundles[index].get("GPU", 0)}
        place = PlacementGroupSchedulingStrategy(group, index)
        return ray.remote(kind).options(**needs, scheduling_strategy=place).remote()

    actors = [actor_in(index, _Host) for index in range(hardware.nodes)]
    nodes: list[Node] = [_RayNode(actor) for actor in actors]
    for node in nodes:
        resources.callback(node.stop)
    server_hosts = [actor_in(index, _ServerHost) for index in range(hardware.nodes, len(bundles))]
    for actor in server_hosts:
        resources.callback(_end, actor, actor.stop.remote)
    environment = {} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""}
    if relays := _get([actor.start.remote(hardware) for actor in server_hosts]):
        environment[RELAYS_VARIABLE] = json.dumps(relays)
    host, port = _get(actors[0].place.remote())
    for index, actor in enumerate(actors):
        arguments = [f"--node-rank={index}", f"--master-addr={host}", f"--master-port={port}"]
        _get(actor.start.remote(NodeSpec(hardware, arguments, "env://", environment)))
    return nodes
