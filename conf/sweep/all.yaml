# All five questions.
include: [data_parallel, scatter, uneven, assemble, loss]
