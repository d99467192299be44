# Choose the ending that makes sense.
# Data: the first fold of CODAH (Chen, D'Arcy, Liu, Fernandez and Downey, 2019; ODC-By 1.0).
task: multiple_choice
options: {label_is: place}   # some endings are numbers
model: sentence-transformers/all-MiniLM-L6-v2
data:
  root: https://raw.githubusercontent.com/Websail-NU/CODAH/HEAD/data/cv_split/fold_0
  train: train.tsv
  test: test.tsv
  columns: [category, text, a, b, c, d, label]
  choices: [a, b, c, d]
  max_length: 64
train: {epochs: 1, batch_size: 16, lr: 1e-4}
