# A predicate's roles, from CoNLL-2012 or Universal Propositions files.
task:
  kind: tagging
  predicates: true
