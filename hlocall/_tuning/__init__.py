"""Passes that change only speed or memory."""

from hlocall._tuning.attention import attend_in_blocks
from hlocall._tuning.batch_splits import keep_batches_split
from hlocall._tuning.channels_last import put_channels_last
from hlocall._tuning.checkpoints import add_checkpoints
from hlocall._tuning.convolutions import choose_convolutions
from hlocall._tuning.fused_attention import fuse_attention
from hlocall._tuning.grouped_products import choose_grouped_products
from hlocall._tuning.masked_rows import fuse_masked_rows
from hlocall._tuning.pooling import choose_pooling
from hlocall._tuning.products import unbatch_products
from hlocall._tuning.shared_callees import share_callees, share_checkpoints
from hlocall._tuning.shared_work import share_work
from hlocall._tuning.splits import combine_slices
