name: a
workers: 7
topology: {graph: exact, peers: 2}
sync: {staleness: 4, group: {size: 1}}
