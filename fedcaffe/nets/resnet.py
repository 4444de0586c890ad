"""Writes ResNets (He et al., 2016) as readable prototxt, one line a layer."""

from __future__ import annotations

import math
from typing import NamedTuple

STAGES = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


class Style(NamedTuple):
    size: int
    width: int
    classes: int
    large_stem: bool
    shortcut: str
    classifier: str
    data: str
    poison: str


# Layer names are those of the DBA code's state dicts, with _ for the dots.
STYLES = {
    "cifar10": Style(
        32, 32, 10, False, "shortcut", "linear",
        "alpha: 0.5",
        "per_batch: 5, trigger: {blocks: 4, origin: [0, 0], size: [1, 6], gap: [3, 3]}",
    ),
    "tiny_imagenet": Style(
        64, 64, 200, True, "downsample", "fc",
        "alpha: 0.01, flip: true",
        "per_batch: 20, trigger: {blocks: 4, origin: [0, 0], size: [2, 10], gap: [2, 2]}",
    ),
}  # fmt: skip

_FEED = """\
layer {{
  name: "data" type: "Python" top: "clean_data" top: "clean_label" include {{ phase: TRAIN }}
  python_param {{
    module: "layers" layer: "PartitionDataLayer"
    param_str: "{{dataset: {name}, batch_size: 64, participants: 100, {data}, holdout: 100}}"
  }}
}}
layer {{
  name: "data" type: "Python" top: "clean_data" top: "clean_label" include {{ phase: TEST }}
  python_param {{
    module: "layers" layer: "PartitionDataLayer" param_str: "{{dataset: {name}, batch_size: 50}}"
  }}
}}
layer {{
  name: "poison" type: "Python" bottom: "clean_data" bottom: "clean_label" top: "data" top: "label"
  python_param {{
    module: "layers" layer: "PoisonDataLayer"
    param_str: "{{part: null, target: 2, {poison}}}"
  }}
}}"""


class _Writer:
    def __init__(self, style: Style) -> None:
        self.style = style
        self.lines: list[str] = []
        self.channels = {"data": 3}

    def layer(self, name: str, kind: str, bottoms: list[str], rest: str = "", top: str = "") -> str:
        top = top or name
        wiring = "".join(f' bottom: "{bottom}"' for bottom in bottoms)
        line = f'layer {{ name: "{name}" type: "{kind}"{wiring} top: "{top}"'
        self.lines.append(f"{line}\n  {rest} }}" if rest else f"{line} }}")
        if bottoms:
            self.channels.setdefault(top, self.channels[bottoms[0]])
        return top

    def normed_convolution(
        self, name: str, norm: str, bottom: str, outputs: int, kernel: int, stride: int = 1
    ) -> str:
        filler = _uniform(self.channels[bottom] * kernel**2)
        if self.style.large_stem:
            filler = '{ type: "msra" variance_norm: FAN_OUT }'
        self.channels[name] = outputs
        geometry = f"kernel_size: {kernel} stride: {stride} pad: {kernel // 2}"
        param = f"num_output: {outputs} {geometry} bias_term: false\n    weight_filler {filler}"
        self.layer(name, "Convolution", [bottom], f"convolution_param {{ {param} }}")
        fraction = "batch_norm_param { moving_average_fraction: 0.9 }"
        self.layer(norm, "BatchNorm", [name], fraction, name)
        return self.layer(f"{norm}_scale", "Scale", [name], "scale_param { bias_term: true }", name)

    def relu(self, blob: str) -> str:
        return self.layer(f"{blob}_relu", "ReLU", [blob], top=blob)

    def stem(self) -> str:
        width = self.style.width
        if not self.style.large_stem:
            return self.relu(self.normed_convolution("conv1", "bn1", "data", width, 3))
        blob = self.relu(self.normed_convolution("conv1", "bn1", "data", width, 7, 2))
        window = "pooling_param { pool: MAX kernel_size: 3 stride: 2 pad: 1 }"
        self.layer("pool1", "Pooling", [blob], window)
        self.lines.append("# Caffe's pooling rounds up: drop the extra row and column.")
        side = self.style.size // 4
        shape = f"dummy_data_param {{ shape {{ dim: 1 dim: 1 dim: {side} dim: {side} }} }}"
        self.layer("pool1_size", "DummyData", [], shape)
        return self.layer("pool1_crop", "Crop", ["pool1", "pool1_size"])

    def block(self, name: str, bottom: str, width: int, stride: int, bottleneck: bool) -> str:
        self.lines.append("")
        roster = [(width, 3, stride), (width, 3, 1)]
        if bottleneck:
            roster = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        blob = bottom
        for index, settings in enumerate(roster, 1):
            blob = self.relu(blob) if index > 1 else blob
            blob = self.normed_convolution(
                f"{name}_conv{index}", f"{name}_bn{index}", blob, *settings
            )
        if stride > 1 or self.channels[bottom] != self.channels[blob]:
            side = f"{name}_{self.style.shortcut}"
            outputs = self.channels[blob]
            bottom = self.normed_convolution(f"{side}_0", f"{side}_1", bottom, outputs, 1, stride)
        return self.relu(self.layer(name, "Eltwise", [blob, bottom]))

    def classifier(self, bottom: str) -> str:
        self.lines.append("")
        self.layer("pool", "Pooling", [bottom], "pooling_param { pool: AVE global_pooling: true }")
        filler = _uniform(self.channels[bottom])
        fillers = f"\n    weight_filler {filler}\n    bias_filler {filler}"
        param = f"inner_product_param {{ num_output: {self.style.classes}{fillers} }}"
        return self.layer(self.style.classifier, "InnerProduct", ["pool"], param)


def _uniform(fan_in: int) -> str:
    bound = 1 / math.sqrt(fan_in)
    return f'{{ type: "uniform" min: -{bound:.6g} max: {bound:.6g} }}'


def resnet(depth: int, style_name: str, deploy: bool = False) -> str:
    style = STYLES[style_name]
    writer = _Writer(style)
    command = f"fedcaffe resnet --depth {depth} --style {style_name}{' --deploy' * deploy}"
    writer.lines += [f"# Written by: {command}", f'name: "ResNet-{depth}"', ""]
    if deploy:
        shape = f"input_param {{ shape {{ dim: 1 dim: 3 dim: {style.size} dim: {style.size} }} }}"
        writer.layer("data", "Input", [], shape)
    else:
        writer.lines.append(_FEED.format(name=style_name, data=style.data, poison=style.poison))
    writer.lines.append("")
    blob = writer.stem()
    for stage, blocks in enumerate(STAGES[depth]):
        for index in range(blocks):
            stride = 2 if stage and not index else 1
            name = f"layer{stage + 1}_{index}"
            blob = writer.block(name, blob, style.width << stage, stride, bottleneck=depth >= 50)
    scores = writer.classifier(blob)
    if deploy:
        writer.layer("prob", "Softmax", [scores])
    else:
        writer.layer("loss", "SoftmaxWithLoss", [scores, "label"])
        writer.layer("accuracy", "Accuracy", [scores, "label"], "include { phase: TEST }")
    return "\n".join(writer.lines) + "\n"
