"""The engines that sample responses, and where a response ends."""
