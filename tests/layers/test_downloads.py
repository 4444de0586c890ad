"""Downloads, from a server of the test's own on loopback."""

import dataclasses
import errno
import functools
import hashlib
import http.server
import os
import shutil
import socket
import threading
from pathlib import Path
from unittest import mock

from layers.data import datasets
from layers.data.datasets import download
from layers.data.datasets.known import KNOWN
from tests.layers.test_datasets import DataCase, write_cifar
from tests.support import each, tiny_arrays
from tests.texts import rows_of, write_csv, write_play


class Downloads(DataCase):
    def setUp(self):
        super().setUp()
        self.enter(mock.patch.dict(os.environ, FEDCAFFE_CACHE="cache", no_proxy="127.0.0.1"))
        self.enter(mock.patch.object(download, "_PAUSES", (0, 0, 0)))
        self.arrays = tiny_arrays(10, 2, side=32, channels=3)
        write_cifar("made/cifar-10-batches-py", self.arrays, binary=False)
        archive = Path(shutil.make_archive("served/cifar-10-python", "gztar", "made"))
        self.checksum = hashlib.md5(archive.read_bytes()).hexdigest()
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="served")
        self.server = self.enter(http.server.HTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        self.addCleanup(self.server.shutdown)

    def publish(self, checksum, port):
        downloads = {"cifar-10-python.tar.gz": checksum}
        addresses = (f"http://127.0.0.1:{port}/",)
        known = dataclasses.replace(KNOWN["cifar10"], addresses=addresses, downloads=downloads)
        self.enter(mock.patch.dict(KNOWN, cifar10=known))

    def test_the_first_use_downloads_and_the_second_does_not(self):
        self.publish(self.checksum, self.server.server_port)
        self.assert_holds(datasets.load("cifar10"), self.arrays)
        shutil.rmtree("served")
        self.assert_holds(datasets.load("cifar10"), self.arrays)

    @each([("banking77", 30), ("shakespeare", 54)])
    def test_the_text_sets_are_plain_files(self, name, count):
        write_play("served/input.txt")
        for split in ("train", "test"):
            write_csv(f"served/{split}.csv", rows_of(30), header=("text", "category"))
        served = {file: Path("served", file).read_bytes() for file in KNOWN[name].downloads}
        downloads = {file: hashlib.md5(content).hexdigest() for file, content in served.items()}
        addresses = (f"http://127.0.0.1:{self.server.server_port}/",)
        known = dataclasses.replace(KNOWN[name], addresses=addresses, downloads=downloads)
        self.enter(mock.patch.dict(KNOWN, {name: known}))
        self.assertEqual(len(datasets.load(name).arrays.train_labels), count)

    def test_a_wrong_checksum_keeps_nothing(self):
        self.publish("0" * 32, self.server.server_port)
        self.assert_refuses("checksum is wrong", "cifar10")
        self.assertEqual(list(Path("cache/cifar10").glob("cifar*")), [])

    def test_offline_it_says_what_to_put_where_and_that_works(self):
        silent = self.enter(socket.socket())
        silent.bind(("127.0.0.1", 0))
        self.publish(self.checksum, silent.getsockname()[1])
        self.assert_refuses("Put cifar-10-python.tar.gz from .* in .*cache/cifar10", "cifar10")
        shutil.copy("served/cifar-10-python.tar.gz", "cache/cifar10")
        self.assert_holds(datasets.load("cifar10"), self.arrays)

    def test_it_tries_again_and_others_can_read_the_file(self):
        self.publish(self.checksum, self.server.server_port)
        self.addCleanup(os.umask, os.umask(0o022))
        serve, failures = http.server.SimpleHTTPRequestHandler.do_GET, [503, 500]

        def flaky(handler):
            handler.send_error(failures.pop()) if failures else serve(handler)

        with mock.patch.object(http.server.SimpleHTTPRequestHandler, "do_GET", flaky):
            self.assert_holds(datasets.load("cifar10"), self.arrays)
        self.assertEqual(os.stat("cache/cifar10/cifar-10-python.tar.gz").st_mode & 0o777, 0o644)

    def test_a_full_disk_is_no_network_fault(self):
        self.publish(self.checksum, self.server.server_port)
        with mock.patch("shutil.move", side_effect=OSError(errno.ENOSPC, "No space left")):
            self.assert_refuses("cannot store the data set there: .*No space left", "cifar10")

    def test_a_cut_off_file_in_the_cache_is_fetched_again(self):
        self.publish(self.checksum, self.server.server_port)
        datasets.load("cifar10")
        for name in ("cifar-10-python.tar.gz", "cifar-10-batches-py/data_batch_2"):
            os.truncate(f"cache/cifar10/{name}", 100)
        self.assert_holds(datasets.load("cifar10"), self.arrays)
