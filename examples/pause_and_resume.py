"""Runs an instance over gRPC, pauses it, and finds its memory again after the resume.

It needs the stubs from "barista python-stubs" on its path. See docs/guides/python.md.
"""

import os
import secrets
import time
import uuid

import grpc
from barista.node.v1alpha1 import node_pb2 as pb
from barista.node.v1alpha1 import node_pb2_grpc, processes_pb2

socket = os.environ.get("BARISTA_NODE", "/run/barista/node.sock")
node = node_pb2_grpc.NodeAgentStub(grpc.insecure_channel(f"unix:{socket}"))


def new_ulid():
    bits = int(time.time() * 1000) << 80 | secrets.randbits(80)
    return "".join("0123456789ABCDEFGHJKMNPQRSTVWXYZ"[bits >> n & 31] for n in range(125, -1, -5))


def perform(call, request):
    """Submits a request and waits for its operation. With the same key, a retry would be safe."""
    request.idempotency_key = str(uuid.uuid4())
    *_, operation = node.WatchOperation(pb.WatchOperationRequest(op_id=call(request).op_id))
    if operation.state != pb.OPERATION_STATE_DONE:
        raise RuntimeError(f"{operation.kind} failed: {operation.error.message}")
    return operation


def shell(instance_id, line):
    start = processes_pb2.ExecStart(instance_id=instance_id, cmd=["sh", "-c", line])
    frames = list(node.Exec(iter([processes_pb2.ExecFrame(start=start)])))
    if frames[-1].exit.code != 0:
        raise RuntimeError(b"".join(frame.stderr for frame in frames).decode())
    return b"".join(frame.stdout for frame in frames).decode().strip()


box = new_ulid()
image = perform(node.PullImage, pb.PullImageRequest(image="python:3.12", if_missing=True)).image
spec = pb.InstanceSpec(
    instance_id=box,
    template=pb.TemplateRef(oci=image),
    process=pb.Process(args=["sleep", "infinity"]),
)
perform(node.CreateInstance, pb.CreateInstanceRequest(spec=spec))
try:
    perform(node.StartInstance, pb.StartInstanceRequest(instance_id=box))
    # /tmp is memory, so only a pause keeps it.
    shell(box, "python3 -c 'print(6 * 7)' >/tmp/answer")
    perform(node.PauseInstance, pb.PauseInstanceRequest(instance_id=box))
    print(pb.InstanceState.Name(node.GetInstance(pb.GetInstanceRequest(instance_id=box)).state))

    try:
        shell(box, "true")
    except grpc.RpcError as refusal:
        print("While paused:", dict(refusal.trailing_metadata())["barista-reason"])

    perform(node.ResumeInstance, pb.ResumeInstanceRequest(instance_id=box))
    print("After the resume:", shell(box, "cat /tmp/answer"))
finally:
    perform(node.DestroyInstance, pb.DestroyInstanceRequest(instance_id=box))
