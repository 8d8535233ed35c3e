"""A plugin with which pydicom decodes lossless and 12-bit JPEG, through libjpeg-turbo.

pydicom's own plugins for these need a library that is under the GPL. A plugin has to be a module.
"""

import imagecodecs
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

PLUGIN = "libjpeg-turbo"
LOSSLESS = (uid.JPEGLossless, uid.JPEGLosslessSV1)
_END_OF_IMAGE = b"\xff\xd9"


def is_available(syntax: str) -> bool:
    return True


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    """The samples as they are stored, pixel by pixel. pydicom converts the colours."""
    if _END_OF_IMAGE not in frame:  # The library would fill in the rest.
        raise ValueError("its JPEG data was cut short")
    colours = "RGB" if runner.samples_per_pixel == 3 else None
    values = imagecodecs.jpeg8_decode(frame, colorspace=colours, outcolorspace=colours)
    runner.set_option("planar_configuration", 0)
    return values.astype(f"<u{runner.bits_allocated // 8}", copy=False).tobytes()


for _syntax in (*LOSSLESS, uid.JPEGExtended12Bit):
    get_decoder(_syntax).add_plugin(PLUGIN, (__name__, decode_frame.__name__))
