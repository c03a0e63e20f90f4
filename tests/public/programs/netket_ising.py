"""NetKet's variational ground state of an Ising chain. It shards its Markov chains over all devices by itself."""

import netket as nk

chain = nk.graph.Chain(12)
spins = nk.hilbert.Spin(s=0.5, N=chain.n_nodes)
sampler = nk.sampler.MetropolisLocal(spins, n_chains=64)
model = nk.models.RBM(alpha=2, param_dtype=float)
state = nk.vqs.MCState(sampler, model, n_samples=1024, seed=0, sampler_seed=1)
driver = nk.driver.VMC(
    nk.operator.IsingJax(spins, chain, h=1.0),
    nk.optimizer.Sgd(0.05),
    variational_state=state,
    preconditioner=nk.optimizer.SR(diag_shift=0.1),
)
driver.run(n_iter=300)
