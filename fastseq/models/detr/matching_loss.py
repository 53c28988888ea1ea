"""The loss of a set of predicted objects in an image (Carion et al., 2020). It is small, and runs on the host."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.extras import require
from fastseq.layers.activation import softmax
from fastseq.layers.base import Layer
from fastseq.layers.helpers import Like
from fastseq.layers.loss_terms import note_terms

TINY = 1e-30  # an area, so that two points have an overlap


class Overlap(NamedTuple):
    value: Array  # (...)
    slopes: Array  # (..., 4), by the predicted box's numbers


def generalised_overlap(predicted: Array, truth: Array) -> Overlap:
    """Return the generalised IoU of boxes (..., 4), and its gradient.

    In areas, it is shared / union - (hull - union) / hull. The hull is the smallest box around both.
    """
    predicted, truth = np.broadcast_arrays(predicted, truth)
    sides = predicted[..., 2:]
    low = predicted[..., :2] - sides / 2
    high = predicted[..., :2] + sides / 2
    true_low = truth[..., :2] - truth[..., 2:] / 2
    true_high = truth[..., :2] + truth[..., 2:] / 2
    shared_sides = np.maximum(np.minimum(high, true_high) - np.maximum(low, true_low), 0)
    hull_sides = np.maximum(high, true_high) - np.minimum(low, true_low)

    def area(of_sides: Array) -> Array:
        return of_sides.prod(axis=-1, keepdims=True)

    shared = area(shared_sides)
    union = area(sides) + area(truth[..., 2:]) - shared + TINY
    hull = area(hull_sides) + TINY

    # The derivative of an area with respect to one side is the other side.
    dunion = 1 / hull - shared / union**2
    dshared_sides = (1 / union - dunion) * shared_sides[..., ::-1] * (shared_sides > 0)
    dhull_sides = -union / hull**2 * hull_sides[..., ::-1]
    dhigh = np.where(high < true_high, dshared_sides, dhull_sides)
    dlow = -np.where(low > true_low, dshared_sides, dhull_sides)
    slopes = np.concatenate([dlow + dhigh, (dhigh - dlow) / 2 + dunion * sides[..., ::-1]], axis=-1)
    return Overlap((shared / union + union / hull - 1)[..., 0], slopes)


class MatchingLoss(Layer):
    """The loss of `DETR`, which matches each true object with one prediction.

    The matching has the lowest total cost in each image. A prediction that is left over should say "no object"::

        cost = -class_cost * probability + box_cost * distance - overlap_cost * overlap
        loss = cross_entropy + mean over the objects of (box_weight * distance + overlap_weight * (1 - overlap))

    Here ``probability`` is the predicted probability of the object's class, ``distance`` is the L1 distance between the
    two boxes, and ``overlap`` is their generalised IoU. The matching needs SciPy.

    Parameters
    ----------
    no_object_weight : float, default 0.1
        The weight of an unmatched prediction in the mean cross-entropy. A matched one has the weight 1.
    box_weight : float, default 5.0
        The weight of the L1 distance in the loss.
    overlap_weight : float, default 2.0
        The weight of the generalised IoU in the loss.
    class_cost : float, default 1.0
        The weight of the class probability in the matching.
    box_cost : float, default 5.0
        The weight of the L1 distance in the matching.
    overlap_cost : float, default 2.0
        The weight of the generalised IoU in the matching.
    """

    def __init__(
        self,
        no_object_weight: float = 0.1,
        box_weight: float = 5.0,
        overlap_weight: float = 2.0,
        class_cost: float = 1.0,
        box_cost: float = 5.0,
        overlap_cost: float = 2.0,
    ) -> None:
        self.no_object_weight = checks.number("no_object_weight", no_object_weight, 0)
        self.box_weight = checks.number("box_weight", box_weight, 0)
        self.overlap_weight = checks.number("overlap_weight", overlap_weight, 0)
        self.class_cost = checks.number("class_cost", class_cost, 0)
        self.box_cost = checks.number("box_cost", box_cost, 0)
        self.overlap_cost = checks.number("overlap_cost", overlap_cost, 0)

    def _matches(self, probabilities: Array, boxes: Array, labels: Array, true_boxes: Array) -> Array:
        """Return (3, true objects): for each object, its image, its prediction, and its index in the labels."""
        pair_up = require("scipy.optimize").linear_sum_assignment
        found = [np.zeros((3, 0), np.int64)]
        for n in range(len(labels)):
            objects = np.flatnonzero(labels[n] >= 0)
            predicted = boxes[n][:, None]  # (Q, 1, 4), against (objects, 4)
            truth = true_boxes[n, objects]
            costs = self.box_cost * np.abs(predicted - truth).sum(axis=2)
            costs -= self.class_cost * probabilities[n][:, labels[n, objects]]
            costs -= self.overlap_cost * generalised_overlap(predicted, truth).value
            predictions, chosen = pair_up(np.where(np.isfinite(costs), costs, 0))  # the loss shows any NaN
            found.append(np.stack([np.full(len(chosen), n), predictions, objects[chosen]]))
        return np.concatenate(found, axis=1)

    def forward(self, scores: ArrayLike, boxes: ArrayLike, labels: ArrayLike, true_boxes: ArrayLike) -> np.float64:
        """Return the loss of Q predictions for each image, given up to K true objects.

        A box is the x and y of its centre, its width and its height, all as fractions of the image's size.

        Parameters
        ----------
        scores : array of shape (N, Q, n_classes + 1)
            The predicted logits. The last class is "no object".
        boxes : array of shape (N, Q, 4)
            The predicted boxes.
        labels : int array of shape (N, K)
            The classes of the true objects, padded with -1. An image may have at most Q objects.
        true_boxes : array of shape (N, K, 4)
            The boxes of the true objects.

        Returns
        -------
        float
        """
        scores = checks.floats("scores", scores, ("N", "Q", "classes + 1"))
        N, Q, V = scores.shape
        if V == 0:
            raise ValueError(f"scores has shape {scores.shape}, but needs a last class for no object")
        boxes = to_cpu(checks.floats("boxes", boxes, (N, Q, 4), scores)).astype(np.float64)
        labels = checks.host_ids("labels", labels, V - 1, (N, "K"), low=-1, noun="label")
        true_boxes = to_cpu(checks.floats("true_boxes", true_boxes, (*labels.shape, 4))).astype(np.float64)
        _check_truth(labels, true_boxes, Q)
        log_probs = to_cpu(scores).astype(np.float64)
        probabilities = to_cpu(softmax(scores)).astype(np.float64)
        # By way of the likeliest class, whose probability cannot underflow.
        log_probs += np.log(probabilities.max(axis=2, keepdims=True)) - log_probs.max(axis=2, keepdims=True)
        images, predictions, objects = self._matches(probabilities, boxes, labels, true_boxes)

        wanted = np.full((N, Q, 1), V - 1)
        wanted[images, predictions, 0] = labels[images, objects]
        fractions = np.where(wanted == V - 1, self.no_object_weight, 1.0)
        fractions /= fractions.sum() or 1
        loss = -(fractions * np.take_along_axis(log_probs, wanted, axis=2)).sum()
        dlogits = fractions * (probabilities - (wanted == np.arange(V)))

        predicted = boxes[images, predictions]
        truth = true_boxes[images, objects]
        overlap = generalised_overlap(predicted, truth)
        count = max(len(predicted), 1)
        loss += (
            self.box_weight * np.abs(predicted - truth).sum() + self.overlap_weight * (1 - overlap.value).sum()
        ) / count
        dboxes = np.zeros_like(boxes)
        dboxes[images, predictions] = (
            self.box_weight * np.sign(predicted - truth) - self.overlap_weight * overlap.slopes
        )
        self.save_for_backward((dlogits, dboxes / count, Like.of(scores).sample))
        note_terms(N)
        return np.float64(loss)

    def backward(self, dout: float = 1) -> tuple[Array, Array]:
        """Return the gradients of `scores` (N, Q, n_classes + 1) and of `boxes` (N, Q, 4), multiplied by `dout`."""
        dlogits, dboxes, like = self.saved_for_backward()
        dout = checks.number("dout", dout)
        dlogits = on_device_of(like, (dout * dlogits).astype(like.dtype))
        return dlogits, on_device_of(like, (dout * dboxes).astype(like.dtype))


def _check_truth(labels: Array, true_boxes: Array, predictions: int) -> None:
    real = true_boxes[labels >= 0]
    if (bad := real[~((real >= 0) & (real <= 1 + 1e-3))]).size:
        raise ValueError(
            f"true_boxes holds {bad[0]:g}, but a box is its centre, width and height as fractions of the image, 0 to 1"
        )
    if (most := np.count_nonzero(labels >= 0, axis=1).max(initial=0)) > predictions:
        raise ValueError(f"labels has {most} objects in one image, but there are only {predictions} predictions")
