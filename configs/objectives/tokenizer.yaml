# A tokenizer for pretrain.yaml. The plays are not included, so give the path of their text:
#   orchestrator tokenizer path/to/input.txt --type bpe --vocab-size 1000 -o configs/objectives/tokenizer
# or put it beside this file, and run: orchestrator tokenizer configs/objectives/tokenizer.yaml
data: input.txt
output: tokenizer
type: bpe
vocab_size: 1000
