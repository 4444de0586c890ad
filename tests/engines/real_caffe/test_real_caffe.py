from unittest import mock

import pytest
from caffe.proto import caffe_pb2
from google.protobuf import descriptor_pb2

from fedcaffe.engines import availability
from fedcaffe.nets.legacy import upgrade_net
from fedcaffe.nets.schema import pb
from fedcaffe.nets.table import CAFFE_ONLY_TYPES, LAYER_TYPES
from tests.support import BODY, ROOT, Case, caffe, final_weights

CHECK = ["check", "--solver", "solver.prototxt"]


def described(descriptor):
    file = descriptor_pb2.FileDescriptorProto.FromString(descriptor.serialized_pb)
    return {
        message.name: (
            {
                (f.name, f.number, f.type, f.label, f.type_name, f.default_value, f.options.packed)
                for f in message.field
                if "V0" not in f.type_name
            },
            {(e.name, value.name, value.number) for e in message.enum_type for value in e.value},
        )
        for message in file.message_type
        if message.name not in ("V0LayerParameter", "RawBlob")
    }


class RealCaffe(Case):
    def test_our_schema_is_caffes(self):
        self.assertEqual(
            described(pb.NetParameter.DESCRIPTOR.file), described(caffe_pb2.DESCRIPTOR)
        )

    def test_we_know_each_of_its_layer_types_and_their_old_names(self):
        known = sorted(caffe.layer_type_list())
        self.assertEqual(sorted([*LAYER_TYPES, *CAFFE_ONLY_TYPES, "Python"]), known)
        old = pb.NetParameter(layers=[pb.V1LayerParameter(type=number) for number in range(1, 40)])
        self.assertLessEqual({layer.type for layer in upgrade_net(old, "").layer}, set(known))

    @pytest.mark.slow
    def test_a_layer_outside_the_table_trains_and_its_abort_is_caught(self):
        mvn = 'layer { name: "mvn" type: "MVN" bottom: "data" top: "even" }\n'
        self.project(body=mvn + BODY.replace('bottom: "data"', 'bottom: "even"'))
        run = self.train({"attack.attackers": 0})
        self.assertLess(run.metrics[-1]["loss"], run.metrics[0]["loss"])
        self.edit("net.prototxt", '"MVN"', '"Tile"')
        self.assert_refused(CHECK, "layer 'mvn'", "Caffe could not set it up")

    def test_a_build_without_python_layers_is_named(self):
        self.project()
        with mock.patch.object(availability.real_caffe(), "layer_type_list", lambda: ["ReLU"]):
            self.assert_refused(CHECK, "built without Python layers")

    def test_plain_caffe_loads_the_final_model_with_the_presets_deploy_net(self):
        settings = {"layers.data.participants": 100, "evaluation.images": 10, "report": False}
        run = self.train(settings, "demo", rounds=1)
        for deploy in (run.path, ROOT / "prototxt/demo"):
            weights = str(run.path / "final.caffemodel")
            net = caffe.Net(str(deploy / "deploy.prototxt"), caffe.TEST, weights=weights)
            self.assertEqual(net.forward()["prob"].shape, (1, 10))
            self.assertEqual(
                net.params["conv1"][0].data.ravel().tolist(), final_weights(run)[:500].tolist()
            )


class Modules(Case):
    def test_a_pytorch_module_is_refused_with_the_reason(self):
        self.project()
        reason = "real Caffe cannot run a PyTorch module; use --engine torch"
        self.assert_refused([*CHECK, "--set", "model=mine:Net"], reason)
