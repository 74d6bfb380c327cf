#!/bin/bash
echo 'from statistics import median' >/app/median.py
