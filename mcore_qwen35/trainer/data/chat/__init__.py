"""From conversations to tokens, with the assistant's marked."""
