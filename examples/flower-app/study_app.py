"""Flower looks for the two apps in the folder that it is given."""

from fedprompt.api import flower

server = flower.server
client = flower.client
