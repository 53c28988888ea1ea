"""The public layers that only pictures and speech need. `fastseq` imports them at the first use of one."""

from fastseq.layers.convolution import Convolution1D as Convolution1D
from fastseq.layers.convolution import Convolution2D as Convolution2D
from fastseq.layers.convolution import MaxPooling2D as MaxPooling2D
from fastseq.layers.matching_loss import MatchingLoss as MatchingLoss
from fastseq.layers.patches import ClassToken as ClassToken
from fastseq.layers.patches import Patches as Patches
