# OLD
from workers.model.vision.llava import LlavaBuilder


class Joining(LlavaBuilder):
    join, outline = LlavaBuilder.build, LlavaBuilder.skeleton
