"""The intermediate representation: tensor nodes, scalar expressions and dirty regions."""
