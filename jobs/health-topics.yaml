# Find the kinds of measure that governments announced in a pandemic, and compare them with the experts' own scheme.
# Data: CCCSL (Desvars-Larrive et al., Complexity Science Hub Vienna, 2020; CC BY-SA 4.0). The labels are read only to
# compare. It needs: pip install 'raytrain[topics]'
data:
  root: https://raw.githubusercontent.com/amel-github/covid19-interventionmeasures/HEAD
  train: COVID19_non-pharmaceutical-interventions_version2_utf8.csv
  text: Comment
  label: Measure_L1
stages:
  lda: {topics: {count: [8, 12, 20]}}
  hdp: {topics: {method: hdp}}
