alpha: [alpha]
beta: [beta]
