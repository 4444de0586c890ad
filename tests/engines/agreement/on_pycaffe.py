"""Runs cases on whichever `caffe` imports, and returns every array. Also a script for real Caffe."""

import json
import sys
from pathlib import Path

import caffe
import numpy as np


def _randomize(net, random):
    for name, blobs in net.params.items():
        for blob in blobs:
            low = 0.5 if net.layer_dict[name].type == "BatchNorm" else -1
            blob.data[...] = random.uniform(low, 1, blob.data.shape)


def _feed(net, case, random):
    for name in net.inputs:
        blob = net.blobs[name]
        if name == "label":
            blob.data[...] = random.randint(0, case["classes"], blob.data.shape)
        elif case.get("ties"):
            blob.data[...] = random.randint(-1, 2, blob.data.shape)
        else:
            blob.data[...] = random.uniform(case.get("low", -2), 2, blob.data.shape)


def _parameters(net, field):
    return {
        f"{name}[{index}].{field}": getattr(blob, field).copy()
        for name, blobs in net.params.items()
        for index, blob in enumerate(blobs)
    }


def run_net(case):
    Path("net.prototxt").write_text(case["net"])
    net, random = caffe.Net("net.prototxt", case.get("phase", 0)), np.random.RandomState(0)
    if not case.get("fillers"):
        _randomize(net, random)
    _feed(net, case, random)
    arrays = {f"{name}.data": top.copy() for name, top in net.forward().items()}
    arrays["names"] = np.array([*net.blobs, *net.layer_dict])
    if case.get("backward", True):
        for name in net.outputs:
            if not net.blob_loss_weights[name]:
                net.blobs[name].diff[...] = random.normal(size=net.blobs[name].data.shape)
        arrays.update({f"{name}.diff": diff.copy() for name, diff in net.backward().items()})
    return {**arrays, **_parameters(net, "data"), **_parameters(net, "diff")}


def run_solver(case):
    Path("net.prototxt").write_text(case["net"])
    Path("solver.prototxt").write_text(f'net: "net.prototxt" {case["solver"]}')
    solver, random = caffe.get_solver("solver.prototxt"), np.random.RandomState(0)
    _randomize(solver.net, random)
    before = _parameters(solver.net, "data")
    for _ in range(7):
        _feed(solver.net, case, random)
        solver.step(1)
    moved = {
        f"{key} moved": values - before[key]
        for key, values in _parameters(solver.net, "data").items()
    }
    return {**moved, **_parameters(solver.net, "diff")}


def run_weights(case):
    """Load the other side's file if there is one, and leave one of this side's."""
    Path("net.prototxt").write_text(case["net"])
    net, random = caffe.Net("net.prototxt", caffe.TEST), np.random.RandomState(0)
    if Path(case["file"]).exists():
        net.copy_from(case["file"])
    else:
        _randomize(net, np.random.RandomState(1))
        (net.save_hdf5 if case["file"].endswith("h5") else net.save)(case["file"])
    _feed(net, case, random)
    return {name: top.copy() for name, top in net.forward().items()}


def _as_text(message):
    return np.array(message.SerializeToString().hex())


def run_spec(case):
    """A net written from Python, and run on more inputs than fit its batch."""
    make, spec = caffe.layers, caffe.NetSpec()
    spec.x, spec["z"] = make.Input(shape=[{"dim": [4, 2, 6, 6]}, {"dim": [4, 3]}], ntop=2)
    filler, rates = {"type": "xavier"}, [{"lr_mult": 1}, {"lr_mult": 2, "decay_mult": 0}]
    maps = make.Convolution(spec.x, num_output=4, kernel_size=3, weight_filler=filler, param=rates)
    spec.relu = make.ReLU(maps, in_place=True)
    pooled = make.Pooling(
        spec.relu, pooling_param={"pool": caffe.params.Pooling.AVE}, kernel_size=2
    )
    first, second = make.Slice(make.TanH(pooled), ntop=2, slice_point=[1])
    spec.quiet = make.Silence(first, spec.z, ntop=0, include={"phase": caffe.TEST})
    spec.out = make.InnerProduct(make.TanH(second), num_output=5, name="classifier")
    Path("net.prototxt").write_text(str(spec.to_proto()))
    net, random = caffe.Net("net.prototxt", caffe.TEST), np.random.RandomState(0)
    _randomize(net, random)
    arrays = {"named": _as_text(spec.to_proto()), "bare": _as_text(spec.out.to_proto())}
    for count in (3, 8, 9):
        given = {"x": random.normal(size=(count, 2, 6, 6)), "z": np.zeros((count, 3))}
        found = net.forward_all(blobs=["Pooling1"], **given)
        arrays.update({f"{name} of {count}": values for name, values in found.items()})
    return arrays


def run_io(case):
    io, floats = caffe.io, np.random.RandomState(0).normal(size=(2, 3, 4)).astype(np.float32)
    old = io.array_to_blobproto(floats)
    old.num, old.channels, old.height, old.width = 1, 4, 3, 2
    blob, vector = (
        io.array_to_blobproto(floats, -floats),
        io.arraylist_to_blobprotovector_str([floats, floats[0]]),
    )
    data = [
        io.array_to_datum(floats),
        io.array_to_datum(np.uint8(abs(floats) * 50).transpose(2, 1, 0), 7),
    ]
    found = [io.blobproto_to_array(old), io.blobproto_to_array(blob, return_diff=True)]
    found += [*io.blobprotovector_str_to_arraylist(vector), *map(io.datum_to_array, data)]
    found += [np.array([str(each.dtype) for each in found]), np.array(vector.hex())]
    return dict(enumerate([*found, *map(_as_text, [blob, *data])]))


def run_all(cases):
    return {
        f"{number}: {key}": values
        for number, case in enumerate(cases)
        for key, values in globals()[f"run_{case.get('kind', 'net')}"](case).items()
    }


if __name__ == "__main__":
    np.savez(sys.argv[2], **run_all(json.loads(Path(sys.argv[1]).read_text())))
