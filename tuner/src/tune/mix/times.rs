//! How long each matrix takes for one token, in each of its formats.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use nibblesmith::model::Matrix;
use nibblesmith_quantize::mix::Cost;

use super::Study;
use crate::base::console;
use crate::base::interrupt::Interrupt;
use crate::carried;
use crate::db::archive::Archive;
use crate::db::store::Store;
use crate::problem::shape::Shape;
use crate::problem::size::Size;
use crate::source::catalog::Catalog;
use crate::source::checkpoint::roles::Roles;
use crate::source::project::Project;
use crate::target::backend::Backend;
use crate::target::case::Case;
use crate::tune::bench;
use crate::tune::candidates::CandidatePool;
use crate::tune::session::Session;

/// For one format at one shape.
const ALLOWANCE: Duration = Duration::from_millis(100);

/// Where and how to time.
pub struct Timing<'a> {
    pub project: &'a Project,
    pub catalog: &'a Catalog<'a>,
    pub database: &'a Path,
    pub backend: Backend,
    pub threads: usize,
    pub weight_mib: u64,
    pub fresh: bool,
}

impl Study<'_> {
    /// Leaves out the formats that cannot be timed.
    pub fn measure_times(
        &mut self,
        timing: &Timing,
        archive: &mut Archive,
        interrupt: &Interrupt,
    ) -> Result<()> {
        let Timing { backend, threads, .. } = *timing;
        let roles = Roles::of(&self.source.model);
        // The sizes of its matmuls for one token, and their number. An embedding has none.
        let work = |matrix: &Matrix| {
            let ((m, calls), [n, k]) = (roles.role(matrix)?.rows_and_calls(1), matrix.shape());
            (calls > 0.0).then_some(([m, n, k], calls))
        };
        let mut wanted = BTreeMap::new();
        for (matrix, formats) in self.matrices.iter().zip(&self.formats) {
            for (format, (sizes, _)) in formats.iter().filter_map(|it| Some(it).zip(work(matrix))) {
                wanted.entry(format.key()).or_insert((format, BTreeSet::new())).1.insert(sizes);
            }
        }
        let (mut kernels, mut lacking) = (Vec::new(), Vec::new());
        for (key, (format, shapes)) in wanted {
            let kernel = timing.catalog.for_scheme(&format.scheme)?;
            match backend.can_compile() || carried::carries(&kernel.signature) {
                true => kernels.push((key, kernel, shapes)),
                false => lacking.push(format.name().to_owned()),
            }
        }
        if !lacking.is_empty() {
            let lacking = lacking.join(", ");
            console::note(format_args!(
                "note: rustc was not found, so these formats are left out: {lacking}"
            ));
        }
        let (mut keys, mut cases) = (Vec::new(), Vec::new());
        for (key, kernel, shapes) in &kernels {
            for &sizes @ [m, n, k] in shapes {
                let case = Case::new(kernel, backend, threads, Size::Matmul(Shape { m, n, k }));
                if case.backend.refusal(&case).is_none() {
                    keys.push((key.clone(), sizes));
                    cases.push(case);
                }
            }
        }
        let times = HashMap::<_, _>::from_iter(
            keys.into_iter().zip(timing.times(&cases, archive, interrupt)?),
        );
        for (index, matrix) in self.matrices.clone().into_iter().enumerate() {
            let Some((sizes, calls)) = work(matrix) else { continue };
            let is_timed = self.retain(index, |format, cost| {
                Some(Cost { microseconds: calls * (*times.get(&(format.key(), sizes))?)?, ..cost })
            });
            ensure!(is_timed, "{:?} cannot be timed in any of the formats", matrix.name());
        }
        let threads = match (backend.label(), threads) {
            (Some(_), _) => String::new(),
            (None, 1) => ", 1 thread".into(),
            (None, _) => format!(", {threads} threads"),
        };
        self.timed_on = Some(format!("{}, {}{threads}", backend.device().name, backend.set_name()));
        Ok(())
    }
}

impl Timing<'_> {
    /// Each case's microseconds, from the database if it has them. `None` where its kernel fails.
    fn times(
        &self,
        cases: &[Case],
        archive: &mut Archive,
        interrupt: &Interrupt,
    ) -> Result<Vec<Option<f64>>> {
        let winners = cases.iter().zip(bench::winners(cases)?);
        let chosen =
            Vec::from_iter(winners.map(|(case, winner)| (case, bench::chosen(case, winner))));
        let mut times = Vec::new();
        for &(case, variant) in &chosen {
            times.push(archive.time_alone(case, variant, self.weight_mib)?.filter(|_| !self.fresh));
        }
        let missing = Vec::from_iter((0..cases.len()).filter(|at| times[*at].is_none()));
        if missing.len() < cases.len() {
            let (known, all) = (cases.len() - missing.len(), cases.len());
            console::note(format_args!("note: the database had {known} of {all} times"));
        }
        if missing.is_empty() {
            return Ok(times);
        }
        missing.iter().try_for_each(|at| cases[*at].require_memory(self.weight_mib))?;
        let mut store = Store::open(self.database, "bench", self.backend)?;
        let prepared = bench::prepare(
            missing.iter().map(|at| chosen[*at]),
            &[self.threads],
            self.project,
            &mut store,
        );
        // An interrupt also ends the compiler, whose complaint would mislead.
        let (mut pools, toolchain) = interrupt.check().and(prepared)?;
        let budget = ALLOWANCE * missing.len() as u32;
        let mut session = Session::new(&mut store, &mut pools, self.weight_mib, &toolchain, budget);
        for at in missing {
            let finding = session.bench(chosen[at].0, chosen[at].1, ALLOWANCE);
            times[at] = interrupt.check().and(finding)?.map(|finding| finding.time.median);
        }
        drop(session);
        for failure in pools.iter().flat_map(CandidatePool::failures) {
            console::note(format_args!("warning: {failure}"));
        }
        Ok(times)
    }
}
