"""The GPT example on 4 hosts and six networks: the time to DDP's loss, with no `sync`."""

from rivals import networks

if __name__ == "__main__":
    networks.main(__doc__, hosts=4)
