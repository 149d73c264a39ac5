"""Users' own methods and backbones, in modules and files that register them."""

from drod.methods.plugins.loading import load_plugin, note_registered, plugin_sources, stand_ins
