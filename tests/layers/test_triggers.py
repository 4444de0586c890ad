import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from layers import InputError
from layers.loading.settings import validate
from layers.poisoning.poison import PoisonSettings
from tests.support import Case

GREY = np.full((1, 3, 6, 6), 0.5, np.float32)


def trigger(**options):
    return validate(PoisonSettings, {"target": 0, "trigger": options}, "test").trigger


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


class Triggers(Case):
    def test_the_papers_mnist_trigger(self):
        corners = [(0, 0), (0, 6), (3, 0), (3, 6)]
        expected = [[(row, column + step) for step in range(4)] for row, column in corners]
        self.assertEqual(trigger().pixels(), expected)

    def test_24_pixels_among_any_number_of_attackers(self):
        union = sorted(sum(trigger(size=[1, 6]).pixels(), []))
        for count in (1, 5, 8):
            parts = trigger(size=[1, 6], split=count).pixels()
            self.assertEqual((len(parts), all(parts), sorted(sum(parts, []))), (count, True, union))
        with self.assertRaisesRegex(InputError, "24 pixels cannot be split into 25"):
            trigger(size=[1, 6], split=25)

    @given(st.integers(1, 12), pairs(0, 4), pairs(1, 3), pairs(0, 3))
    def test_generated_parts_are_disjoint_and_make_the_union(self, blocks, origin, size, gap):
        made, black = (
            trigger(blocks=blocks, origin=origin, size=size, gap=gap),
            np.zeros((1, 2, 28, 28)),
        )
        parts = [made.draw(black, part) for part in range(made.part_count)]
        np.testing.assert_array_equal(sum(parts), made.draw(black, -1))
        self.assertEqual([part.sum() for part in parts], [2 * size[0] * size[1]] * blocks)

    def test_a_patch_replaces_its_area_only(self):
        Image.new("RGB", (2, 2), (255, 0, 51)).save("patch.png")
        drawn = trigger(name="patch", image="patch.png", origin=[1, 2], size=[2, 3]).draw(GREY, -1)
        expected = GREY.copy()
        expected[0, :, 1:3, 2:5] = [[[1]], [[0]], [[0.2]]]
        np.testing.assert_allclose(drawn, expected)
        board = trigger(name="patch", size=[2, 2]).draw(GREY, -1)
        self.assertEqual(board[0, 0, :2, :3].tolist(), [[1, 0, 0.5], [0, 1, 0.5]])

    def test_a_blend_mixes_every_pixel(self):
        Image.new("L", (9, 9), 255).save("white.png")
        drawn = trigger(name="blend", image="white.png", opacity=0.2).draw(GREY[:, :1], -1)
        np.testing.assert_allclose(drawn, 0.6, rtol=1e-6)

    def test_label_flipping_leaves_the_image(self):
        np.testing.assert_array_equal(trigger(name="label_flip").draw(GREY, -1), GREY)
