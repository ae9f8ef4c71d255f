site_name: nearkin
theme:
  name: readthedocs
  navigation_depth: 2
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
strict: true
validation:
  anchors: warn
