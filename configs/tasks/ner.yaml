# Named entities, as in CoNLL-2003, for which letter case matters.
init_from: google-bert/bert-base-cased
task:
  kind: tagging
