"""`gpu-check`: proves on the user's own node that training gives transformers' numbers.

The command's own process runs transformers on the CPU and compares. All of our code runs in `worker` processes.
"""
