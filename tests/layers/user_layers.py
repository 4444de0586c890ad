"""Python layers as a user would write them."""

import caffe
import numpy as np


class TimesTen(caffe.Layer):
    def setup(self, bottom, top):
        self.forwards = 0

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        self.forwards += 1
        top[0].data[...] = 10 * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 10 * top[0].diff


class Gain(caffe.Layer):
    """Multiplies by a learned number, which starts at param_str."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = float(self.param_str)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        top[0].data[...] = self.blobs[0].data[0] * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += np.sum(top[0].diff * bottom[0].data)
        if propagate_down[0]:
            bottom[0].diff[...] = self.blobs[0].data[0] * top[0].diff


class Jitter(TimesTen):
    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data + np.random.normal(0, 0.1, top[0].data.shape)  # noqa: NPY002


class FailsInSetup(TimesTen):
    def setup(self, bottom, top):
        raise KeyError("no such thing")


class FailsInForward(TimesTen):
    def forward(self, bottom, top):
        raise ZeroDivisionError("halfway")


class SumLoss(caffe.Layer):
    """The sum of its bottom, so that every gradient is 1."""

    def setup(self, bottom, top):
        top[0].reshape(1)

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data.sum()

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff[0]


class Confusions(caffe.Layer):
    """Notes each image's label and prediction in a file."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        for index in range(len(top)):
            top[index].reshape(1)

    def forward(self, bottom, top):
        with open("confusions", "a") as log:
            np.savetxt(log, np.column_stack([bottom[1].data, bottom[0].data.argmax(1)]), "%d")
