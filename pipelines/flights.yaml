# How late will a flight arrive, given what is known as it leaves the gate?
# Each of the 3,800 flight numbers is a task. Some fly daily, and many only a few times.
#
#   python pipelines/fetch_flights.py
#   mtl-dask run pipelines/flights.yaml
name: flights
data:
  source: data/flights.csv.zip
  task: flight
  target: arr_delay
  features: [dep_delay, distance, hour, month, carrier, origin]
  incomplete: skip  # cancelled and diverted flights have no arrival
features:
  categorical: [month]
model: {type: psvr}
workdir: work/flights
