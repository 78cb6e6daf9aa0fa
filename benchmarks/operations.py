"""Six operations problems, written as practitioners write them, each with a strong `rule`.

A rule's defaults are the best of a grid, on other seeds than those that the suite is scored on.
"""

import math

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Storage(gymnasium.Env):
    """A battery trades for a week, by the hour, on a price that follows the day, wanders and sometimes spikes."""

    capacity, power, efficiency, wear = 8.0, 2.0, 0.93, 1.5
    usual = 50 + 18 * np.sin((np.arange(24) - 12) * np.pi / 12) + 9 * np.sin((np.arange(24) - 5) * np.pi / 6)
    observation_space = Dict(charge=Box(0, capacity), price=Box(-np.inf, np.inf), hour=Discrete(24))
    action_space = Box(-power, power)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.charge, self.deviation = 0, 0.0, 0.0
        return self.observe(), {}

    def observe(self):
        self.price = self.usual[self.hour % 24] + self.deviation
        return {"charge": np.float32([self.charge]), "price": np.float32([self.price]), "hour": self.hour % 24}

    def step(self, action):
        flow = min(max(float(action[0]), -self.charge), self.capacity - self.charge)
        bought = flow / self.efficiency if flow > 0 else flow * self.efficiency
        profit = -self.price * bought - self.wear * abs(flow)
        self.charge, self.hour = self.charge + flow, self.hour + 1
        spike = self.np_random.exponential(40) if self.np_random.random() < 0.02 else 0.0
        self.deviation = 0.8 * self.deviation + self.np_random.normal(0, 6) + spike
        return self.observe(), profit, False, self.hour == 168, {}

    @classmethod
    def rule(cls, obs, margin=5.0, ahead=8):
        """Trade at full power where the price is far enough from the usual one of the hours ahead."""
        gap = cls.usual[(obs["hour"] + 1 + np.arange(ahead)) % 24].mean() + 4 - obs["price"][0]
        return np.float32([cls.power * np.sign(gap) * (abs(gap) > margin)])


class Maintenance(gymnasium.Env):
    """Six machines wear out, and one crew overhauls one at a time, in two days, or in five if it has broken down."""

    output = np.array([10.0, 10, 14, 14, 20, 26])
    wear_rate = np.array([0.10, 0.22, 0.12, 0.2, 0.15, 0.18])
    yields = np.array([1.0, 0.97, 0.92, 0.82, 0.65, 0.0])
    observation_space = Dict(wear=Box(0, 5, (6,)), days_left=Box(0, 5, (6,)))
    action_space = Discrete(7)  # The last is to wait.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.wear, self.days_left = 0, self.np_random.integers(0, 4, 6), np.zeros(6, int)
        return self.observe()

    def observe(self):
        mask = np.append((self.wear > 0) & (self.days_left.sum() == 0), True)
        return {"wear": np.float32(self.wear), "days_left": np.float32(self.days_left)}, {"action_mask": mask}

    def step(self, action):
        cost = 0
        if action < 6:
            self.days_left[action], cost = (5, 60) if self.wear[action] == 5 else (2, 12)
            self.wear[action] = 0
        running = self.days_left == 0
        made = (self.output * self.yields[self.wear] * running).sum()
        self.wear = np.minimum(self.wear + running * (self.np_random.random(6) < self.wear_rate), 5)
        self.day, self.days_left = self.day + 1, np.maximum(self.days_left - 1, 0)
        obs, info = self.observe()
        return obs, made - cost, False, self.day == 200, info

    @classmethod
    def rule(cls, obs, limit=3, broken_weight=0.1):
        """Of the machines at the limit or past it, take the one that loses most. A broken one takes longer."""
        wear = obs["wear"].astype(int)
        loss = cls.output * np.where(wear == 5, broken_weight, 1 - cls.yields[wear]) * (wear >= limit)
        return 6 if obs["days_left"].any() or not loss.any() else int(loss.argmax())


class Pricing(gymnasium.Env):
    """A season's stock is sold over 40 days, to customers who come more often towards the end and will pay less."""

    visitors, mean_value = np.linspace(4, 12, 40), np.linspace(70, 35, 40)
    observation_space, action_space = Box(0, np.inf, (2,)), Box(10, 250)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock = 0, int(self.np_random.integers(20, 90))
        return np.float32([self.stock, self.day]), {}

    def step(self, action):
        price = float(action[0])
        buyers = self.np_random.poisson(self.visitors[self.day] * math.exp(-price / self.mean_value[self.day]))
        sold = min(self.stock, buyers)
        self.stock, self.day = self.stock - sold, self.day + 1
        return np.float32([self.stock, self.day]), price * sold, self.day == 40 or not self.stock, False, {}

    @classmethod
    def rule(cls, obs):
        """The textbook's: each day, solve the rest of the season as if demand were its mean."""
        stock, day = obs[0], int(obs[1])
        values, shadows = cls.mean_value[day:], np.arange(0.0, 200)[:, None]
        sales = (cls.visitors[day:] * np.exp(-1 - shadows / values)).sum(1)
        return np.float32([min(250, values[0] + np.count_nonzero(sales > stock))])


class Routing(gymnasium.Env):
    """Each job joins the queue of one of four servers, of unequal speed. Every job costs 1 for each unit of time."""

    rates, arrival_rate = np.array([4.0, 2.0, 1.0, 0.4]), 6.0
    observation_space, action_space = Box(0, np.inf, (4,)), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs, self.queues = 0, np.zeros(4)
        return np.float32(self.queues), {}

    def step(self, action):
        self.queues[action] += 1
        gap, before = self.np_random.exponential(1 / self.arrival_rate), self.queues.sum()
        self.queues = np.maximum(self.queues - self.np_random.poisson(self.rates * gap), 0)
        self.jobs += 1
        return np.float32(self.queues), -gap * (before + self.queues.sum()) / 2, False, self.jobs == 300, {}

    @classmethod
    def rule(cls, obs, own=1.0, power=0.5):
        """The shortest expected delay, with a weight on the job's own service and a power of the speed."""
        return int(((obs + own) / cls.rates**power).argmin())


class Perishables(gymnasium.Env):
    """A blood bank orders platelets that come the next day and keep for three. The oldest are used first."""

    mean_demand = np.array([13.0, 10, 13, 10, 14, 5, 6])
    observation_space, action_space = Dict(by_age=Box(0, 30, (3,)), weekday=Discrete(7)), Discrete(31)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock = 0, [4, 4, 8]  # The oldest first.
        return self.observe(), {}

    def observe(self):
        return {"by_age": np.array(self.stock, np.float32), "weekday": self.day % 7}

    def step(self, action):
        short = int(self.np_random.poisson(self.mean_demand[self.day % 7] * self.np_random.gamma(12, 1 / 12)))
        for age in range(3):
            used = min(short, self.stock[age])
            self.stock[age] -= used
            short -= used
        wasted = self.stock.pop(0)
        cost = 20 * short + 7 * wasted + 0.5 * sum(self.stock) + 4 * (action > 0)
        self.stock.append(int(action))
        self.day += 1
        return self.observe(), -cost, False, self.day == 140, {"short": short, "wasted": wasted}

    @classmethod
    def rule(cls, obs, z=2.0):
        """Order up to two days' demand and z deviations, not counting what is likely to expire tonight."""
        today, tomorrow = cls.mean_demand[[obs["weekday"], (obs["weekday"] + 1) % 7]]
        usable = obs["by_age"].sum() - max(0, obs["by_age"][0] - today)
        return int(np.clip(round(today + tomorrow + z * math.sqrt(today + tomorrow) - usable), 0, 30))


class Autoscaling(gymnasium.Env):
    """Servers take three steps to boot and cost by the step. Requests that they cannot serve wait, at a price."""

    observation_space, action_space = Box(-np.inf, np.inf, (8,)), Box(-6, 6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.burst, self.backlog, self.servers, self.booting = 0, 0.0, 0.0, 20, [0, 0, 0]
        self.load = self.usual(0)
        return self.observe(), {}

    @staticmethod
    def usual(t):
        return 200 + 120 * math.sin(2 * math.pi * t / 96)

    def observe(self):
        angle = 2 * math.pi * self.t / 96
        return np.float32([self.load, self.backlog, self.servers, *self.booting, math.sin(angle), math.cos(angle)])

    def step(self, action):
        change = round(float(action[0]))
        self.booting.append(max(change, 0))
        self.servers = max(1, self.servers + self.booting.pop(0) + min(change, 0))
        self.t, self.burst = self.t + 1, 0.9 * self.burst + self.np_random.normal(0, 0.05)
        self.load = self.usual(self.t) * math.exp(self.burst) + self.np_random.normal(0, 8)
        self.backlog = min(500.0, max(0.0, self.backlog + self.load - 10 * self.servers))
        cost = self.servers + sum(self.booting) + 0.3 * self.backlog
        return self.observe(), -cost, False, self.t == 288, {"backlog": self.backlog}

    @classmethod
    def rule(cls, obs, headroom=1.1, drain=0.2, band=2.0):
        """Aim at the load that is forecast for when a new server is up, and leave a small surplus alone."""
        t = math.atan2(obs[6], obs[7]) * 96 / (2 * math.pi)
        forecast = cls.usual(t + 4) * (max(obs[0], 1) / cls.usual(t)) ** 0.6
        gap = (headroom * forecast + drain * obs[1]) / 10 - obs[2:6].sum()
        return np.float32([np.clip(gap if gap > 0 else min(0, gap + band), -6, 6)])
