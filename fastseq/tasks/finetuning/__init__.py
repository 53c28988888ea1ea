"""Fine-tuning a pretrained model on rows of chats, completions or labelled texts."""
