# Parts of speech, from the UPOS column of CoNLL-U files.
preset: ner
