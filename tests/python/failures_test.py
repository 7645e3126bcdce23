"""A mistake or a failure is an exception that names the ranks, and never a hang."""

import os
import signal
import threading
import time
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist
from jobs import error_of, run_job
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


def soon(number, seconds=0.5):
    threading.Timer(seconds, os.kill, (os.getpid(), number)).start()


def backward_of_ddp():
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    return lambda: model(torch.ones(2)).sum().backward()


# Each prepares, on all ranks, a wait of rank 0 for rank 1.
WAITS = {
    "blocking": lambda: lambda: dist.all_reduce(torch.ones(1)),
    "async": lambda: lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "send": lambda: lambda: dist.send(torch.ones(1), 1),
    "recv": lambda: lambda: dist.irecv(torch.ones(1), 1).wait(),
    "any source": lambda: lambda: dist.recv(torch.ones(1)),
    "backward": backward_of_ddp,
}


class Failures(unittest.TestCase):
    def test_a_mismatch_names_each_ranks_call_and_the_group_goes_on(self):
        def body(rank):
            group, x = dist.new_group([1, 2]), torch.ones(rank)
            if rank == 0:
                return []
            errors = [
                error_of(lambda: dist.all_reduce(x, group=group)),
                error_of(
                    lambda: dist.all_reduce(x, group=group, async_op=True).get_future().wait()
                ),
                error_of(lambda: dist.barrier(group) if rank == 1 else dist.broadcast(x, 2, group)),
            ]
            dist.all_reduce(total := torch.tensor(rank), group=group)
            assert total == 3
            return errors

        for *sizes, calls in run_job(3, body)[1:]:
            for error in sizes:
                self.assertIn("on group 'ranks 1, 2'", error)
                self.assertIn("rank 1: all_reduce(float32 [1], sum)", error)
                self.assertIn("rank 2: all_reduce(float32 [2], sum)", error)
            self.assertIn("rank 1: barrier()", calls)
            self.assertIn("rank 2: broadcast(float32 [2], root 1)", calls)

    def test_a_call_without_values_is_compared_too(self):
        def body(rank):
            x = torch.ones(rank)
            parts = [x.clone(), x.clone()]
            return [
                error_of(lambda: dist.all_gather(parts, x)),
                error_of(lambda: dist.reduce_scatter(x, parts)),
                error_of(lambda: dist.gather(x, parts if rank == 0 else None)),
                error_of(lambda: dist.scatter(x, parts if rank == 0 else None)),
            ]

        for errors in run_job(2, body):
            for error in errors:
                self.assertIn("the ranks made different calls", error)

    def test_a_killed_rank_is_named(self):
        for name, prepare in WAITS.items():

            def body(rank, prepare=prepare):
                wait = prepare()
                dist.barrier()
                if rank == 1:
                    time.sleep(0.2)
                    os.kill(os.getpid(), signal.SIGKILL)
                return error_of(wait)

            with self.subTest(name):
                self.assertIn("rank 1 died", run_job(2, body, may_die=[1])[0])

    def test_a_rank_that_leaves_is_named(self):
        errors = run_job(2, lambda rank: rank == 0 and error_of(dist.barrier))
        self.assertIn("rank 1 left early", errors[0])

    def test_a_kept_send_does_not_hide_that_its_rank_has_left(self):
        def body(rank):
            group, x, error = dist.new_group(), torch.ones(1), None
            if rank == 1:
                (kept := dist.isend(x, 0, group)).wait()
                dist.destroy_process_group(group)
                assert kept.is_completed()
            else:
                dist.recv(x, 1, group)
                error = error_of(lambda: dist.recv(x, 1, group))
            dist.barrier()
            return error

        self.assertIn("rank 1 left early", run_job(2, body)[0])

    def test_a_receive_from_any_rank_outlasts_a_sender_that_has_exited(self):
        def body(rank):
            if rank == 0:
                return [dist.recv(torch.ones(1)) for _ in range(2)]
            time.sleep(0.8 * (rank - 1))
            dist.send(torch.ones(1), 0)
            os._exit(0)

        self.assertEqual(sorted(run_job(3, body)[0]), [1, 2])

    def test_a_timeout_names_the_absent_rank(self):
        limit = timedelta(seconds=0.5)

        def body(rank):
            groups = [dist.new_group([1, 2]) for _ in range(3)]
            errors = []
            if rank == 1:
                dist.set_timeout(limit, groups[0])
                errors = [
                    error_of(lambda: dist.barrier(groups[0])),
                    error_of(lambda: dist.monitored_barrier(groups[1], limit)),
                    error_of(lambda: dist.irecv(torch.ones(1), 2, groups[2]).wait(limit)),
                ]
            dist.barrier()
            return errors

        for error in run_job(3, body)[1]:
            self.assertIn("timed out after 0.5 s waiting for rank 2;", error)
            self.assertIn("raise `timeout`", error)

    def test_a_call_that_another_rank_has_given_up_fails(self):
        def body(rank):
            group = dist.new_group()
            if rank == 0:
                error_of(lambda: dist.monitored_barrier(group, timedelta(seconds=0.1)))
            dist.barrier()
            return error_of(lambda: dist.monitored_barrier(group))

        self.assertIn("timed out after 0.1 s waiting for rank 1", run_job(2, body)[1])

    def test_destroying_a_group_after_an_exception_waits_for_nobody(self):
        def fail():
            try:
                dist.all_reduce(torch.ones(1), async_op=True)
                raise ValueError("the disk is on fire")
            finally:
                dist.destroy_process_group()

        def body(rank):
            if rank == 1:
                return error_of(fail, ValueError)
            return error_of(lambda: dist.recv(torch.ones(1), 1))

        self.assertIn("rank 1 threw an exception", run_job(2, body)[0])

    def test_a_wait_with_a_limit_leaves_the_call_running(self):
        def body(rank):
            later, x = dist.new_group(), torch.ones(1)
            if rank == 1:
                dist.barrier(later)
            work = dist.all_reduce(x, async_op=True)
            if rank == 0:
                assert "still in progress" in error_of(lambda: work.wait(timedelta(seconds=0.1)))
                dist.barrier(later)
            work.wait()
            return x.item()

        self.assertEqual(run_job(2, body), [2, 2])

    def test_a_rank_that_makes_no_group_is_named(self):
        def body(rank):
            if rank == 2:
                return error_of(lambda: dist.new_group([1, 2], timedelta(seconds=0.5)))
            return time.sleep(1.5)

        self.assertIn("rank 1 of 2 did not arrive within 0.5 s", run_job(3, body)[2])

    def test_ctrl_c_ends_a_wait(self):
        for name, prepare in WAITS.items():

            def body(rank, prepare=prepare):
                wait, later = prepare(), dist.new_group()
                if rank == 0:
                    soon(signal.SIGINT, 0.3)
                    error_of(wait, KeyboardInterrupt)
                dist.barrier(later)
                return error_of(dist.barrier)

            with self.subTest(name):
                self.assertIn("interrupted by Ctrl-C", run_job(2, body, before=default_sigint)[1])

    def test_a_programs_own_handler_of_ctrl_c_ends_no_wait(self):
        caught = []

        def body(rank):
            soon(signal.SIGINT, 0.1)
            time.sleep(0.6 * rank)
            dist.barrier()
            return len(caught)

        def install(_):
            signal.signal(signal.SIGINT, lambda *_: caught.append(True))

        self.assertEqual(run_job(2, body, before=install), [1, 1])

    def test_forked_workers_do_no_harm(self):
        def body(rank):
            total = torch.zeros(1)
            for batch in DataLoader(torch.arange(4.0), num_workers=1):
                dist.all_reduce(batch, async_op=True).wait()
                total += batch
            refusals = DataLoader([0], num_workers=1, collate_fn=lambda _: error_of(dist.barrier))
            assert "forked child" in next(iter(refusals))
            dist.barrier()
            if rank == 1:
                # The child lives until rank 0 has noticed, and must not pass for its parent.
                if os.fork() == 0:
                    os.close(writer)
                    os.read(reader, 1)
                    os._exit(0)
                os.kill(os.getpid(), signal.SIGKILL)
            error = error_of(lambda: dist.recv(total.clone(), 1))
            os.write(writer, b"x")
            return total.item(), error

        reader, writer = os.pipe()
        total, error = run_job(2, body, may_die=[1])[0]
        self.assertEqual(total, 12)
        self.assertIn("rank 1 died", error)


def default_sigint(_):
    """A test runner in the background may start with the signal ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


if __name__ == "__main__":
    unittest.main()
