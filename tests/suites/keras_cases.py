"""Keras's built-in layers, each with the inputs that it is called on."""

import keras
import torch
from keras import layers


def floats(*shape):
    return lambda batch: torch.randn(batch, *shape)


def pixels(*shape):
    return lambda batch: torch.rand(batch, *shape) * 255


def tokens(*shape):
    return lambda batch: torch.randint(0, 7, (batch, *shape), dtype=torch.int32)


def several(*makers):
    return lambda batch: [make(batch) for make in makers]


def padded(batch):
    """A sequence whose last steps are masked."""
    x = torch.randn(batch, 4, 6)
    x._keras_mask = torch.arange(4) < torch.randint(1, 5, (batch, 1))
    return x


VECTOR, SEQUENCE, IMAGE, VOLUME = floats(6), floats(4, 6), floats(6, 6, 4), floats(4, 4, 4, 2)
BY_RANK = {1: SEQUENCE, 2: IMAGE, 3: VOLUME}
PAIR, PHOTO = several(VECTOR, VECTOR), pixels(8, 8, 3)

# By name: a function that makes the layer, and one for each argument, given the size of the batch.
CASES = {}


def case(name, *inputs, args=(), **options):
    """A name is a class's, and may go on after a dot."""
    cls = getattr(layers, name.partition(".")[0])
    CASES[name] = (lambda: cls(*(args() if callable(args) else args), **options)), inputs


for name in ("ELU", "LeakyReLU", "PReLU", "ReLU", "Softmax", "Identity"):
    case(name, VECTOR)
case("Activation", VECTOR, args=["gelu"])
case("Dense", VECTOR, args=[5], activation="tanh")
case("Dense.regularized", VECTOR, args=[5], activity_regularizer="l2")
case("EinsumDense", SEQUENCE, args=["abc,cd->abd", (4, 5)], bias_axes="d")
case("Embedding", tokens(4), args=[7, 5], mask_zero=True)
case("ReversibleEmbedding", tokens(4), args=[7, 5])
case("Lambda", VECTOR, args=[keras.ops.square])
case("Masking", SEQUENCE)
case("ActivityRegularization", VECTOR, l1=0.1, l2=0.1)
case("TorchModuleWrapper", VECTOR, args=lambda: [torch.nn.Linear(6, 3)])

for name in ("Attention", "AdditiveAttention"):
    case(name, several(SEQUENCE, SEQUENCE))
case("MultiHeadAttention", SEQUENCE, SEQUENCE, args=[2, 4])
case("MultiHeadAttention.masked", padded, padded, args=[2, 4], dropout=0.2)
case("GroupQueryAttention", SEQUENCE, SEQUENCE, args=[4, 4, 2])

for rank, x in BY_RANK.items():
    case(f"Conv{rank}D", x, args=[3, 2], padding="same")
    case(f"Conv{rank}DTranspose", x, args=[3, 2], strides=2)
    for kind in ("Average", "Max"):
        case(f"{kind}Pooling{rank}D", x, args=[2])
        case(f"Adaptive{kind}Pooling{rank}D", x, args=[2])
        case(f"Global{kind}Pooling{rank}D", x)
    for kind in ("Cropping", "UpSampling", "ZeroPadding"):
        case(f"{kind}{rank}D", x, args=[2 if kind == "UpSampling" else 1])
    case(f"SpatialDropout{rank}D", x, args=[0.3])
for rank in (1, 2):
    case(f"DepthwiseConv{rank}D", BY_RANK[rank], args=[2])
    case(f"SeparableConv{rank}D", BY_RANK[rank], args=[3, 2])
case("GlobalAveragePooling1D.masked", padded)

for name in ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract"):
    case(name, PAIR)
case("Dot", PAIR, axes=1)

for name in ("Batch", "Layer", "RMS", "Unit"):
    case(f"{name}Normalization", SEQUENCE)
case("GroupNormalization", IMAGE, groups=2)
case("SpectralNormalization", VECTOR, args=lambda: [layers.Dense(4)])

for name in ("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise"):
    case(name, VECTOR, args=[0.3])
case("Dropout.seeded", VECTOR, args=[0.3], seed=1)

case("Flatten", IMAGE)
case("Permute", SEQUENCE, args=[(2, 1)])
case("RepeatVector", VECTOR, args=[3])
case("Reshape", SEQUENCE, args=[(-1, 3)])

for name in ("SimpleRNN", "GRU", "LSTM"):
    case(name, SEQUENCE, args=[5])
    case(f"{name}.masked", padded, args=[5], return_sequences=True, dropout=0.2)
case("RNN", SEQUENCE, args=lambda: [[layers.GRUCell(5), layers.LSTMCell(3)]])
case("Bidirectional", SEQUENCE, args=lambda: [layers.GRU(3)])
case("TimeDistributed", SEQUENCE, args=lambda: [layers.Dense(3)])
case("ConvLSTM1D", floats(2, 5, 2), args=[2, 2])

_EARLIER = set(CASES)
case("CategoryEncoding", tokens(4), num_tokens=7)
case("Discretization", VECTOR, bin_boundaries=[-1.0, 0.0, 1.0])
case("Normalization", VECTOR, mean=1.0, variance=4.0)
case("Rescaling", PHOTO, args=[1 / 255])
for name in ("CenterCrop", "Resizing", "RandomCrop"):
    case(name, PHOTO, args=[4, 4])
for name in ("AutoContrast", "RandomFlip", "RandomGrayscale", "RandomInvert", "Solarization"):
    case(name, PHOTO)
for name in ("RandomBrightness", "RandomContrast", "RandomRotation", "RandomZoom"):
    case(name, PHOTO, args=[0.2])
PREPROCESSING = CASES.keys() - _EARLIER
