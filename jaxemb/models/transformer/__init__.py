"""The one Transformer that BERT, GPT, ModernBERT and Llama are all settings of."""
