"""NumPyro's NUTS on a linear regression, with one chain on each device and its default progress bars."""

import jax
import numpy as np
import numpyro
from numpyro import distributions
from numpyro.infer import MCMC, NUTS

numpyro.set_host_device_count(4)
random = np.random.default_rng(0)
features = random.normal(size=(200, 3))
targets = features @ [1.0, -2.0, 0.5] + 0.3 * random.normal(size=200)


def model(features, targets):
    weights = numpyro.sample("weights", distributions.Normal().expand([3]))
    noise = numpyro.sample("noise", distributions.HalfNormal())
    numpyro.sample("targets", distributions.Normal(features @ weights, noise), obs=targets)


mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=100, num_chains=4, chain_method="parallel")
mcmc.run(jax.random.key(0), features, targets)
mcmc.print_summary()
