site_name: gym_ope
site_description: Off-policy evaluation for Gymnasium and Stable-Baselines3
use_directory_urls: false
exclude_docs: "*.py"

theme:
  name: readthedocs
  highlightjs: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_doctests.py]
            heading_level: 3
            inherited_members: [dataset, flush, weighted]
            members_order: source
            filters:
              - "!^_"
              # Members that serve the library's other parts.
              - "!^(HEADINGS|cells|run|pessimistic_scores|log_weights|missing|floor|is_concluded|as_evidence|without_evidence)$"
              - "!^(to_latent|to_action|log_slope|bends|followed_by|mixed|is_lookup|agent_actions)$"
              - "!^(meet|checks_on|view|layer|around|with_covariates|is_slow|is_drawn|is_ensemble|own_error|families|covariates|fixed|quiet|is_fitted)$"
              - "!^(chooser|penalties|safeguarded|prepared|on_stream|cuts_endless_logs|update_child_locals)$"
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            separate_signature: true

nav:
  - Start: index.md
  - Tutorials:
      - tutorial-mujoco.md
      - tutorial-patients.md
      - tutorial-operations.md
  - Get a log:
      - logging.md
      - tables.md
      - log-format.md
  - Score policies:
      - policies.md
      - intervals.md
      - model.md
      - comparing.md
      - questions.md
      - records.md
      - checkpoints.md
      - reports.md
      - command-line.md
  - Methods:
      - evaluators.md
      - model-rollout.md
      - networks.md
      - mixture-of-experts.md
      - scope-paper.md
      - envs.md
      - extending.md
  - Reference:
      - systems.md
      - benchmarks.md
      - speed.md
      - scale.md
      - architecture.md
      - api.md
