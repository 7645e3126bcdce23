"""The backend's calls give what Gloo's do, and the right values where Gloo has none."""

import threading
import time
import unittest

import torch
import torch.distributed as dist
from calls import compare_with_gloo
from jobs import error_of, normal, run_job


def listed(results):
    return [result.tolist() for result in results]


class Collectives(unittest.TestCase):
    def test_every_call_equals_gloos(self):
        run_job(3, lambda _: [compare_with_gloo(ranks) for ranks in ([0, 1, 2], [1, 2], [2])])

    def test_strided_tensors_are_read_and_written_in_place(self):
        def body(rank):
            def matrix():
                return torch.tensor([[1, 2], [3, 4]]) + 10 * rank

            dist.all_reduce((summed := matrix())[:, 0])
            dist.broadcast((shared := matrix())[:, 1], 1)
            dist.all_gather(list((gathered := matrix()).unbind(1)), matrix()[:, 0])
            dist.all_gather_into_tensor((flat := matrix()).t(), matrix()[:, 0])
            dist.reduce_scatter_tensor((part := matrix())[:, 1], matrix().t())
            dist.all_to_all_single((swapped := matrix()).t(), matrix().t())
            return listed([summed, shared, gathered, flat, part, swapped])

        gathered = [[1, 11], [3, 13]]
        self.assertEqual(
            run_job(2, body),
            [
                [[[12, 2], [16, 4]], [[1, 12], [3, 14]], gathered, gathered]
                + [[[1, 12], [3, 16]], gathered],
                [[[12, 12], [16, 14]], [[11, 12], [13, 14]], gathered, gathered]
                + [[[11, 14], [13, 18]], [[2, 12], [4, 14]]],
            ],
        )

    def test_lists_may_be_uneven(self):
        def body(rank):
            lengths = [2, 0, 3]
            dist.all_gather(
                parts := [torch.zeros(n) for n in lengths], normal(lengths[rank], rank).float()
            )
            assert all(x.equal(normal(len(x), r).float()) for r, x in enumerate(parts))
            dist.reduce_scatter(own := torch.zeros(lengths[rank]), parts)
            torch.testing.assert_close(own, 3 * parts[rank])
            received = [torch.zeros(source + rank) for source in range(3)]
            dist.all_to_all(
                received, [torch.full([rank + to], 10.0 * rank + to) for to in range(3)]
            )
            return listed(received)

        self.assertEqual(run_job(3, body)[1], [[1], [11, 11], [21, 21, 21]])

    def test_sixteen_bit_sums_are_rounded_once(self):
        def body(rank):
            dist.all_reduce(x := torch.tensor([256.0, 1, 1][rank], dtype=torch.bfloat16))
            return x.item()

        self.assertEqual(run_job(3, body), [258] * 3)

    def test_a_future_completes_without_a_wait(self):
        def body(rank):
            seen, done = [], threading.Event()
            time.sleep(0.2 * rank)
            work = dist.all_reduce(torch.tensor([1.0 + 2 * rank]), async_op=True)
            work.get_future().then(lambda future: (seen.extend(future.value()), done.set()))
            assert done.wait(60) and work.is_completed()
            x = torch.tensor([rank])
            transfer = dist.isend(x, 1) if rank == 0 else dist.irecv(x, 0)
            return listed([*seen, *work.result(), *transfer.get_future().wait()])

        self.assertEqual(run_job(2, body), [[[4], [4], [0]]] * 2)

    def test_callbacks_may_make_calls_and_wait_for_them(self):
        """There are more of them than background threads."""

        def body(rank):
            def again(future):
                return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

            time.sleep(0.2 * rank)
            works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(30)]
            futures = [work.get_future().then(again) for work in works]
            return listed(future.wait() for future in futures)

        self.assertEqual(run_job(2, body), [[[4]] * 30] * 2)

    def test_a_callbacks_call_follows_the_calls_that_were_started_before_it(self):
        def body(rank):
            a, b, c = (torch.tensor([scale]) for scale in (1, 10, 100))
            time.sleep(0.2 * rank)
            first, second = (dist.all_reduce(x, async_op=True).get_future() for x in (a, b))
            waiting = first.then(lambda _: second.wait())
            time.sleep(0.2 * rank)  # so that `first` is complete by now on only one rank
            first.then(lambda _: dist.all_reduce(c)).wait()
            waiting.wait()
            return listed([a, b, c])

        self.assertEqual(run_job(2, body), [[[2], [20], [200]]] * 2)

    def test_a_blocking_call_follows_the_async_calls_before_it(self):
        """Rank 0 makes it while they are queued, and rank 1 once they have ended."""

        def body(rank):
            a, b = torch.tensor([1]), torch.tensor([10])
            time.sleep(0.2 * rank)
            works = [dist.all_reduce(a, async_op=True) for _ in range(3)]
            for work in works * rank:
                work.wait()
            dist.all_reduce(b)
            return listed([a, b])

        self.assertEqual(run_job(2, body), [[[8], [20]]] * 2)

    def test_async_calls_on_two_groups_may_start_in_any_order(self):
        def body(rank):
            groups = [dist.new_group(), dist.new_group()]
            xs, order = [torch.tensor([rank + 1]), torch.tensor([rank + 10])], [rank, 1 - rank]
            for work in [dist.all_reduce(xs[i], group=groups[i], async_op=True) for i in order]:
                work.wait()
            return listed(xs)

        self.assertEqual(run_job(2, body), [[[3], [21]]] * 2)

    def test_inference_tensors_are_written(self):
        def body(rank):
            results = []
            with torch.inference_mode():
                for is_async in (False, True):
                    parts = [torch.tensor(-1), torch.tensor(-1)]
                    if work := dist.all_gather(parts, torch.tensor(rank), async_op=is_async):
                        work.get_future().wait()
                    results.append(listed(parts))
            return results

        self.assertEqual(run_job(2, body), [[[0, 1], [0, 1]]] * 2)

    def test_bad_arguments_are_named_and_the_group_goes_on(self):
        x = torch.ones(4)
        mistakes = {
            "the mean of integers": lambda: dist.all_reduce(x.long(), dist.ReduceOp.AVG),
            "needs integers or bools": lambda: dist.all_reduce(x, dist.ReduceOp.BOR),
            "no PREMUL_SUM": lambda: dist.all_reduce(x, dist._make_nccl_premul_sum(2.0)),
            "the tensor is expanded": lambda: dist.all_reduce(x[:1].expand(4)),
            "can only be summed": lambda: dist.all_reduce(x.to_sparse(), dist.ReduceOp.MAX),
            "one for each of the 2 ranks": lambda: dist.all_gather([x.clone()], x),
            "is not 2 times the 4": lambda: dist.all_gather_into_tensor(torch.ones(7), x),
            "give one dtype": lambda: dist.reduce_scatter_tensor(torch.ones(2).double(), x),
            "do not divide 4 rows": lambda: dist.all_to_all_single(x.clone(), x, [1, 2], [2, 2]),
            "rank 0 sends 2 values to rank 0, which expects 1": lambda: dist.all_to_all_single(
                x.clone(), x, [1, 3], [2, 2]
            ),
            "root 5 is not in this group": lambda: dist.broadcast(x, 5),
        }

        def body(_):
            errors = [error_of(mistake) for mistake in mistakes.values()]
            dist.barrier()
            return errors

        for errors in run_job(2, body):
            for expected, error in zip(mistakes, errors, strict=True):
                self.assertIn(expected, error)


if __name__ == "__main__":
    unittest.main()
