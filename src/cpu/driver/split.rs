//! How an output is cut into tasks.

use std::iter::successors;
use std::ops::Range;

/// Threads start at different times and run at different speeds, so the last is this many tasks late.
const LAG: f32 = 0.5;

/// The rows or the columns of an output.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Side {
    pub len: usize,
    /// It is cut only at multiples of this.
    pub unit: usize,
    /// Each part costs as if it were this much longer, since it reads the other operand again.
    pub overhead: usize,
}

impl Side {
    fn units(&self) -> usize {
        self.len.div_ceil(self.unit)
    }

    /// The length of the longest of `parts`, in whole units.
    fn longest(&self, parts: usize) -> usize {
        self.units().div_ceil(parts) * self.unit
    }

    fn part(&self, index: usize, parts: usize) -> Range<usize> {
        let units = even_range(self.units(), parts, index);
        units.start * self.unit..self.len.min(units.end * self.unit)
    }
}

/// An output's rows cut into M blocks and its columns into ranges, with a task for each pair.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    sides: [Side; 2],
    parts: [usize; 2],
    threads: usize,
}

impl Split {
    /// The split that `threads` finish soonest, of those with up to about `tasks` tasks, or with as many
    /// more as M blocks of at most `most_rows` need. Neither side is empty.
    pub fn new(sides: [Side; 2], most_rows: usize, [threads, tasks]: [usize; 2]) -> Self {
        let [rows, columns] = sides.map(|side| side.units());
        let least = rows.div_ceil((most_rows / sides[0].unit).max(1));
        let mut best = Self { sides, parts: [least, 1], threads };
        if rows == 1 || tasks == 1 {
            best.parts[1] = tasks.min(columns);
            return best;
        }
        // The most parts that take no more rounds than `parts`, beside `others` of the other side.
        let filled =
            |parts: usize, others: usize| (parts * others).next_multiple_of(threads) / others;
        // One side or the other has few parts.
        let counts =
            successors(Some(tasks), |tasks| Some(tasks / 2).filter(|half| *half >= threads));
        let counts = counts.flat_map(|tasks| (1..=tasks.isqrt()).map(move |few| (tasks, few)));
        let candidates = counts.flat_map(|(tasks, few)| {
            let (m_blocks, ranges) = (rows.min(least + few - 1), columns.min(few));
            [
                [rows.min(filled(least.max(tasks / ranges), ranges)), ranges],
                [m_blocks, columns.min(filled((tasks / m_blocks).max(1), m_blocks))],
            ]
        });
        let mut shortest = f32::INFINITY;
        for split in candidates.map(|parts| Self { sides, parts, threads }) {
            if split.time() < shortest {
                (best, shortest) = (split, split.time());
            }
        }
        best
    }

    /// Until the last thread is done, in the time of one output.
    fn time(&self) -> f32 {
        let [rows, columns] = [0, 1].map(|at| self.longest()[at].min(self.sides[at].len) as f32);
        let [more_rows, more_columns] = self.sides.map(|side| side.overhead as f32);
        let rounds = self.tasks().div_ceil(self.threads) as f32 + LAG;
        rounds * (rows * columns + more_rows * columns + rows * more_columns)
    }

    /// The same for fewer rows, which may be none.
    pub fn of_rows(mut self, rows: usize) -> Self {
        self.sides[0].len = rows;
        self.parts[0] = self.parts[0].min(self.sides[0].units());
        self
    }

    /// The most rows and columns of a task, in whole units.
    pub fn longest(&self) -> [usize; 2] {
        [0, 1].map(|at| self.sides[at].longest(self.parts[at]))
    }

    /// Whether each task has all the columns.
    pub fn has_whole_rows(&self) -> bool {
        self.parts[1] == 1
    }

    pub fn tasks(&self) -> usize {
        self.parts[0] * self.parts[1]
    }

    /// A task's rows and columns.
    pub fn task(&self, index: usize) -> [Range<usize>; 2] {
        let place = neighbouring(index, self.tasks(), self.threads);
        let ([rows, columns], [m_blocks, ranges]) = (self.sides, self.parts);
        [rows.part(place % m_blocks, m_blocks), columns.part(place / m_blocks, ranges)]
    }
}

/// Renumbers `tasks` so that those which the pool deals to one of `threads` are neighbours. It then
/// reads one stream of weights, and seldom writes to a cache line of another thread's.
pub(crate) fn neighbouring(index: usize, tasks: usize, threads: usize) -> usize {
    even_range(tasks, threads, index % threads).start + index / threads
}

/// One of the `parts` of `0..total`, whose lengths differ by at most one. The longer come first.
fn even_range(total: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (total / parts) + index.min(total % parts);
    start(index)..start(index + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Matmuls and convolutions of real models, and awkward sizes.
    fn splits() -> impl Iterator<Item = (Split, usize)> {
        let rows = [1, 2, 7, 16, 49, 64, 196, 511, 784, 3136, 12544];
        let columns = [1, 24, 64, 144, 576, 1000, 1536, 4096, 14336, 49152];
        let shapes = rows.into_iter().flat_map(move |m| columns.map(|n| [m, n]));
        let shapes = shapes.filter(|[m, n]| m * n <= 1 << 24);
        let threads = [1, 2, 3, 6, 8, 16, 24, 61, 64];
        let calls = shapes.flat_map(move |shape| threads.map(|threads| (shape, threads)));
        calls.flat_map(|([m, n], threads)| {
            let blockings =
                [(6, 32, 252, 1, 8), (4, 16, 96, 4, 8), (6, 64, 24, 16, 8), (4, 32, 192, 8, 32)];
            blockings.map(|(mr, nr, most_rows, each, overhead)| {
                let side = |len, unit| Side { len, unit, overhead };
                let tasks = if threads == 1 { 1 } else { threads * each };
                (Split::new([side(m, mr), side(n, nr)], most_rows, [threads, tasks]), most_rows)
            })
        })
    }

    #[test]
    fn tasks_tile_the_output_in_whole_units_within_their_bounds() {
        for (split, most_rows) in splits() {
            let [m, _] = split.sides.map(|side| side.len);
            for fewer in [m, m / 2].map(|rows| split.of_rows(rows)) {
                let mut tasks = Vec::from_iter((0..fewer.tasks()).map(|index| fewer.task(index)));
                tasks.sort_by_key(|[rows, columns]| (columns.start, rows.start));
                let ([m, n], mut next) = (fewer.sides.map(|side| side.len), [0, 0]);
                for task @ [rows, columns] in &tasks {
                    assert_eq!([rows.start, columns.start], next, "{fewer:?}");
                    next = if rows.end == m { [0, columns.end] } else { [rows.end, columns.start] };
                    for ((part, side), most) in task.iter().zip(split.sides).zip(split.longest()) {
                        assert!(part.start % side.unit == 0 && (1..=most).contains(&part.len()));
                    }
                }
                assert_eq!(next, [0, if m == 0 { 0 } else { n }], "{fewer:?}");
            }
            assert!(split.longest()[0] <= most_rows, "{split:?}");
        }
    }

    #[test]
    fn no_thread_gets_much_more_than_its_share() {
        let mut uneven = 0;
        for (split, _) in splits() {
            // Whichever thread has done least takes the next task.
            let mut tiles = vec![0; split.threads];
            for index in 0..split.tasks() {
                let parts = split.task(index).into_iter().zip(split.sides);
                let sizes = parts.map(|(part, side)| part.len().div_ceil(side.unit));
                *tiles.iter_mut().min().unwrap() += sizes.product::<usize>();
            }
            let (share, most) =
                (tiles.iter().sum::<usize>().div_ceil(split.threads), tiles.iter().max().unwrap());
            // An excess is not worth removing if it costs less than one more M block of a tile's width.
            let cut = (split.sides[0].overhead / split.sides[0].unit).max(2);
            // A few long tasks may beat many short ones that each read an operand again.
            assert!(*most <= share + (share / 2).max(cut), "{most} tiles for {share}: {split:?}");
            uneven += usize::from(*most > share + (share / 8).max(2));
        }
        assert!(uneven <= splits().count() / 100, "{uneven} are over an eighth off");
    }
}
