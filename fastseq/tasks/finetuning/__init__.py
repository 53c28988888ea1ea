"""Fine-tuning a pretrained model on chats, completions, labelled texts or labelled images."""
