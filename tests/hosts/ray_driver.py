"""Makes a job of Ray actors, two on each node. Usage: ray_driver.py FOLDER"""

import os
import secrets
import socket
import sys

import ray


@ray.remote(num_cpus=1)
class Rank:
    def propose_store(self):
        with socket.create_server(("", 0)) as probe:
            return f"{ray.util.get_node_ip_address()}:{probe.getsockname()[1]}"

    def work(self, rank, size, store, secret, folder):
        from array_rank import report

        import allfold

        os.environ["ALLFOLD_SECRET"] = secret
        report(folder, allfold.Group(rank, size, "actors", store_address=store, timeout=120))


def main(folder):
    ray.init(address="host0:6379")
    hosts = ["host1", "host1", "host0", "host0"]
    actors = [Rank.options(resources={host: 1}).remote() for host in hosts]
    rendezvous = ray.get(actors[0].propose_store.remote()), secrets.token_hex()
    calls = [a.work.remote(rank, len(actors), *rendezvous, folder) for rank, a in enumerate(actors)]
    ray.get(calls)


if __name__ == "__main__":
    main(sys.argv[1])
